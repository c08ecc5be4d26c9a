"""Over generated formulas: a gold equals itself, and a change to its value makes it unequal."""

from hypothesis import given, settings
from hypothesis import strategies as st

from rewards.maths_checks import boxed, has_value_of, is_right

seeded = settings(derandomize=True, deadline=None, max_examples=60, database=None)

# Each # stands for a number from 2 to 9, and each @ for a formula. No form can cancel a part of itself.
ATOMS = ["#", "#.#", "# x", "y^{#}", r"# \hbar", r"# \dot{q}", r"# z^{\prime}", r"\omega_{#}", r"# \vec{v}"]
FORMS = [
    *("@+@", r"\frac{@}{@}", r"\left(@\right)\left(@\right)", r"\sqrt{@}", r"\ln \left(@\right)"),
    *(r"\sum_{n=#}^{\infty} \frac{@}{n !}", r"\prod_{k=1}^{#} \left(k+@\right)"),
    *(
        r"\int_{0}^{#} \left(@\right) d t",
        r"\lim _{s \rightarrow #} \left(s+@\right)",
        r"\left(@+@+\cdots\right)",
    ),
]
UNKNOWN_FORMS = [r"@ \star @", r"\mystery{@}", r"\left.@\right|_{#}"]
LAYOUTS = [
    *("@", "$@$", "w=@", "w=@=@", "@<w<@", "(@, @)", r"@, @, \ldots", "$u=@$ and $w=@$", r"@ \mathrm{~kg}"),
    *("$@$ at $w=#$", r"\begin{cases}@ & w<# \\ @ & \text{otherwise}\end{cases}"),
]


@st.composite
def filled(draw, forms, parts):
    first, *rest = draw(st.sampled_from(forms)).split("@")
    return first + "".join(draw(parts) + piece for piece in rest)


@st.composite
def golds(draw, forms):
    """A gold, and the same with one number changed."""
    formulas = st.recursive(st.sampled_from(ATOMS), lambda parts: filled(forms, parts), max_leaves=4)
    pattern = draw(filled(LAYOUTS, formulas)).replace("%", "%%").replace("#", "%d")
    numbers = [draw(st.integers(2, 8)) for _ in range(pattern.count("%d"))]
    changed = list(numbers)
    changed[draw(st.integers(0, len(numbers) - 1))] += 1
    return pattern % tuple(numbers), pattern % tuple(changed)


def restyled(gold):
    for old, new in [("$", ""), (r"\left(", "("), (r"\right)", ")"), (r"\frac", r"\dfrac"), ("+", r" \, + ")]:
        gold = gold.replace(old, new)
    return r"\displaystyle " + gold.replace(r"^{\prime}", "'") + "."


@seeded
@given(golds(FORMS + UNKNOWN_FORMS))
def test_a_gold_equals_itself_in_any_style(pair):
    gold, _ = pair
    assert is_right(gold, boxed(gold))
    assert is_right(gold, boxed(restyled(gold)))
    assert is_right(restyled(gold), f"<answer>{gold}</answer>")


@seeded
@given(golds(FORMS))
def test_known_notation_is_equal_by_its_value_too(pair):
    gold, _ = pair
    assert has_value_of(gold, boxed(restyled(gold).replace(r"\hbar", r"\hbar \cdot 1 \cdot 1")))


@seeded
@given(golds(FORMS + UNKNOWN_FORMS))
def test_one_changed_number_makes_it_unequal(pair):
    gold, changed = pair
    assert not is_right(gold, boxed(changed))
    assert not is_right(gold, boxed(restyled(changed)))
