"""Decides which session pods to make and which to delete."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest

from grpo_api.session_pods import PodOrder
from grpo_operator import naming
from grpo_operator.views import Pod


@dataclass(frozen=True)
class PodPlan:
    create: list[tuple[str, PodOrder]]
    """Each with the uid of its router."""
    delete: list[Pod]
    over_bound: list[tuple[str, PodOrder]]


def order_of(pod: Pod) -> str:
    return pod.labels.get(naming.ORDER_LABEL, "")


def router_of(pod: Pod) -> str | None:
    return next(iter(pod.owners), None)


def plan_pods(
    orders: Mapping[str, Sequence[PodOrder] | None], pods: Sequence[Pod], unseen: Collection[str], bound: int
) -> PodPlan:
    """`orders` are by the uid of each router in the cache, and None for one that has not answered.

    A new operator may see pods before their router. Kubernetes deletes those whose router is really gone.

    `unseen` are the orders whose pods were made, and are not among `pods` yet. The bound holds whatever the
    routers ask, and counts the pods that are still going.
    """

    def is_unwanted(pod: Pod) -> bool:
        own = ids.get(router_of(pod) or "")
        return pod.is_over if own is None else order_of(pod) not in own

    ids = {uid: {each.id for each in own} for uid, own in orders.items() if own is not None}
    made = {*map(order_of, pods), *unseen}
    queues = [[(uid, o) for o in own or () if o.ticket and o.id not in made] for uid, own in orders.items()]
    missing = [each for turn in zip_longest(*queues) for each in turn if each]
    room = max(0, bound - len(made))
    delete = [pod for pod in pods if is_unwanted(pod) and not pod.is_deleting]
    return PodPlan(missing[:room], delete, missing[room:])
