"""torchrun for `grpo run`. Its store would listen on every interface, whatever address it is given."""

import os
import socket

from torch.distributed import TCPStore, run  # type: ignore[attr-defined]


def main() -> None:
    address, stores = (os.environ["PET_MASTER_ADDR"], int(os.environ["PET_MASTER_PORT"])), []
    if os.environ["PET_NODE_RANK"] == "0":
        # While this store lives, torchrun's shares its server, since both are multi-tenant.
        listener = socket.create_server(address, backlog=socket.SOMAXCONN).detach()
        stores.append(
            TCPStore(
                *address, is_master=True, wait_for_workers=False, multi_tenant=True, master_listen_fd=listener
            )
        )
    run.main()


if __name__ == "__main__":
    main()
