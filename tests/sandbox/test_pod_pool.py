"""Which pods a router orders."""

from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

from grpo_api.session_pods import PodReport, PodState
from grpo_sandbox.providers.pod_pool import OPERATOR_SECONDS, SPARE_SECONDS, PodPool


class Site:
    def __init__(self, capacity, warm=0, image=""):
        self.now = 0
        self.pool = PodPool(capacity, warm, image, lambda: self.now)

    def orders(self, states=()):
        report = PodReport(pods={id: PodState(state=state) for id, state in dict(states).items()})
        return self.pool.exchange(report).orders

    def images(self):
        return Counter(order.image for order in self.orders())

    def start_all(self):
        for order in self.orders():
            if order.ticket:
                self.pool.admit(self.pool.redeem(order.ticket.encode()))


def test_warm_pods_are_replaced_and_make_room_for_sessions_that_wait():
    site = Site(3, warm=2, image="a")
    site.start_all()
    assert site.pool.take("a")
    assert site.images() == {"a": 3}
    site.pool.waiting["b"] = 1
    assert site.images() == {"a": 2, "b": 1}
    assert site.pool.take("a"), "the pod that was ready is the one that is kept"


def test_with_no_default_image_the_last_one_is_kept_warm():
    site = Site(4, warm=1)
    assert site.images() == {}
    for image in "ab":
        site.pool.take(image)
        site.images()
    assert site.images() == {"a": 1, "b": 1}
    site.now += SPARE_SECONDS + 1
    assert site.images() == {"b": 1}


def test_image_that_failed_rests_and_is_then_tried_again():
    site = Site(2, warm=1, image="a")
    (order,) = site.orders()
    assert site.orders({order.id: "BadImage"}) == []
    assert site.pool.obstacle("a").state == "BadImage"
    site.now += 61
    assert (site.images(), site.pool.obstacle("a")) == ({"a": 1}, None)


def test_obstacle_is_one_that_holds_up_every_pod_of_the_image_or_a_silent_operator():
    site = Site(2, warm=2, image="a")
    first, second = (order.id for order in site.orders())
    site.orders({first: "Blocked", second: "Live"})
    assert site.pool.obstacle("a") is None
    assert len(site.orders({first: "Blocked", second: "Blocked"})) == 2
    assert site.pool.obstacle("a").state == "Blocked"
    site.now += OPERATOR_SECONDS + 1
    assert "operator" in site.pool.obstacle("b").message


def test_obstacle_shows_though_the_operator_has_not_come_to_every_order():
    site = Site(2)
    site.pool.waiting["a"] = 2
    first, _ = site.orders()
    site.orders({first.id: "Blocked"})
    assert site.pool.obstacle("a").state == "Blocked"


def test_pod_that_never_starts_becomes_an_obstacle_and_keeps_its_place():
    site = Site(1)
    site.pool.waiting["a"] = 1
    (order,) = site.orders()
    site.now += 601
    assert site.orders({order.id: "Live"}) == [order]
    assert "has not started in 10 minutes" in site.pool.obstacle("a").message


def test_warm_pods_give_way_to_another_image_for_which_the_cluster_has_no_room():
    site = Site(9, warm=2, image="a")
    site.start_all()
    site.pool.waiting["b"] = 1
    (blocked,) = (order for order in site.orders() if order.image == "b")
    assert site.orders({blocked.id: "Blocked"}) == [blocked]
    site.pool.waiting.clear()
    assert site.orders({blocked.id: "Blocked"}) == [blocked], "its session will be back"
    assert len(site.orders({blocked.id: "Live"})) == 3


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    st.integers(1, 4),
    st.integers(0, 5),
    st.sampled_from(["", "a"]),
    st.lists(st.sampled_from(["a", "b", "c", "close", "start", "wait"]), max_size=30),
)
def test_orders_keep_the_bound_and_serve_every_session_with_a_pod_of_its_own(capacity, warm, default, events):
    site, taken, served = Site(capacity, warm, default), [], set()
    pool = site.pool
    for event in [*events, "start"]:
        if event == "close" and taken:
            pool.drop(taken.pop(0))
        elif event == "wait":
            site.now += SPARE_SECONDS + 1
        elif event == "start":
            site.start_all()
            for image in list(pool.waiting.elements()):
                taken.append(pod := pool.take(image))
                assert (pod.image, pod.id in served) == (image, False)
                served.add(pod.id)
            pool.waiting.clear()
        elif len(event) == 1 and len(taken) + pool.waiting.total() < capacity:
            pool.waiting[event] += 1
        orders = {order.id: order for order in site.orders()}
        assert len(orders) <= capacity
        assert all(orders[pod.id].ticket is None for pod in taken)
