"""Decides which session pods to make and which to delete."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest

from grpo_api.base import Json
from grpo_api.session_pods import PodOrder
from grpo_operator import naming, pod_state


@dataclass(frozen=True)
class PodPlan:
    create: list[tuple[str, PodOrder]]
    """Each with the uid of its router."""
    delete: list[Json]
    over_bound: list[tuple[str, PodOrder]]


def order_of(pod: Json) -> str:
    return naming.label_of(pod, naming.ORDER_LABEL) or ""


def router_of(pod: Json) -> str | None:
    return next((owner["uid"] for owner in pod["metadata"].get("ownerReferences", ())), None)


def plan_pods(
    orders: Mapping[str, Sequence[PodOrder] | None], pods: Sequence[Json], unseen: Collection[str], bound: int
) -> PodPlan:
    """`orders` are by the uid of each router in the cache, and None for one that has not answered.

    A new operator may see pods before their router. Kubernetes deletes those whose router is really gone.

    `unseen` are the orders whose pods were made, and are not among `pods` yet. The bound holds whatever the
    routers ask, and counts the pods that are still going.
    """

    def is_unwanted(pod: Json) -> bool:
        own = ids.get(router_of(pod) or "")
        return pod_state.is_over(pod) if own is None else order_of(pod) not in own

    ids = {uid: {each.id for each in own} for uid, own in orders.items() if own is not None}
    made = {*map(order_of, pods), *unseen}
    queues = [[(uid, o) for o in own or () if o.ticket and o.id not in made] for uid, own in orders.items()]
    missing = [each for turn in zip_longest(*queues) for each in turn if each]
    room = max(0, bound - len(made))
    delete = [pod for pod in pods if is_unwanted(pod) and not naming.is_deleting(pod)]
    return PodPlan(missing[:room], delete, missing[room:])
