"""A source of weights behind a real server on loopback, and mirrors that pull from it."""

import contextlib

import aiohttp
import torch
from aiohttp import web
from safetensors.torch import load_file

from grpo_trainer.runtime.event_loop import BackgroundLoop
from grpo_trainer.storage.weights import as_stored, on_device
from grpo_trainer.transfer.mirror import Mirror
from grpo_trainer.transfer.protocol import FILE_ROUTE, MANIFEST_ROUTE


class Link:
    """The network. It notes what crosses it, and `meddle(request, reply)` may change a reply."""

    def __init__(self, source):
        self.source, self.meddle, self.sent = source, None, []
        self.loop = BackgroundLoop()
        self.loop.wait(self._start())

    async def _start(self):
        app = web.Application()
        app.add_routes([web.get(route.path, self._answer) for route in self.source.routes()])
        app.on_response_prepare.append(self._note)
        self.runner = web.AppRunner(app, shutdown_timeout=0.1)
        await self.runner.setup()
        await web.TCPSite(self.runner, "127.0.0.1", 0).start()
        self.url = f"http://127.0.0.1:{self.runner.addresses[0][1]}"
        self.session = aiohttp.ClientSession()

    async def _answer(self, request):
        handler = next(route.handler for route in self.source.routes() if route.path == request.path)
        reply = await handler(request)
        return await self.meddle(request, reply) if self.meddle else reply

    async def _note(self, request, reply):
        if reply.status == 200 and request.path != MANIFEST_ROUTE:
            self.sent.append((request.path, request.query["name"], reply.content_length))

    def mirror(self, folder):
        return Mirror(folder, self.url, self.session)

    def pull(self, mirror):
        self.sent.clear()
        return self.loop.start(mirror.pull()).result(timeout=60)

    @property
    def sent_bytes(self):
        return sum(size for _, _, size in self.sent)

    @property
    def whole_files(self):
        return sorted(name for route, name, _ in self.sent if route == FILE_ROUTE)

    def close(self):
        self.loop.wait(self.session.close())
        self.loop.wait(self.runner.cleanup())
        self.loop.close()


def linked(source):
    return contextlib.closing(Link(source))


def body_of(reply):
    """What a reply of a file would send."""
    return reply._path.read_bytes()


@torch.no_grad()
def nudge(model, share=0.02):
    """Changes that share of the trained values, as a step does once it is rounded to 16 bits."""
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter += torch.randn_like(parameter) * 0.1 * (torch.rand_like(parameter) < share)


def bits(tensors):
    return {
        name: (tensor.dtype, tensor.shape, tensor.reshape(-1).view(torch.uint8).numpy().tobytes())
        for name, tensor in tensors
    }


def bits_in(folder):
    return bits(pair for file in folder.glob("*.safetensors") for pair in load_file(file).items())


def bits_of(model, dtype=torch.bfloat16):
    return bits(as_stored(model, on_device(model, dtype)))
