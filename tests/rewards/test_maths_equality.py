"""Which answers are the same as the gold one."""

from fractions import Fraction

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from grpo_trainer.rewards.maths.equality import equal
from grpo_trainer.rewards.maths.reading import read
from rewards.maths_checks import pairs

seeded = settings(derandomize=True, deadline=None, max_examples=60, database=None)

SAME = pairs(r"""
    25 ¦ 025
    18 ¦ 18.00
    18 ¦ \$18
    18 ¦ 18 dollars
    7 ¦ seven
    3 ¦ 3rd
    1000000 ¦ 1,000,000
    1000000 ¦ 1\,000\,000
    1000000 ¦ 1 000 000
    10080 ¦ 10,\!080
    1234.5 ¦ 1{,}234.5
    2500000 ¦ 2.5 \text{ million}
    1024 ¦ 2^{10}
    1024 ¦ 2**10
    6 ¦ 2(3)
    0.0000001 ¦ 1e-7
    0.0000001 ¦ 1 \times 10^{-7}
    \frac{1}{2} ¦ .5
    \frac{1}{2} ¦ \dfrac12
    \frac{1}{2} ¦ ½
    \frac{1}{2} ¦ 50\%
    \frac{1}{2} ¦ 0.5 \text{ or } 1/2
    \frac{1}{2} ¦ \sin 30^\circ
    \frac{3}{4} ¦ 3:4
    \frac{1}{3} ¦ 0.333333
    \frac{1}{3} ¦ \frac13 \approx 0.33
    \frac{1}{6} ¦ 0.1\overline{6}
    \frac{9}{5} ¦ 1\frac{4}{5}
    -\frac{3}{2} ¦ -1 1/2
    50 ¦ 50\%
    90^\circ ¦ 90
    90^{\circ} ¦ 90 \text{ degrees}
    15\mbox{ cm}^2 ¦ 15 square centimeters
    60 ¦ 60 \text{ km/h}
    60 ¦ 60 km/h
    5 ¦ 5cm
    5 ¦ 5\,\mathrm{m}\cdot\mathrm{s}^{-1}
    2\sqrt{2} ¦ sqrt(8)
    2\sqrt{3} ¦ √12
    \frac{\sqrt3}{3} ¦ \frac{1}{\sqrt{3}}
    1+\sqrt2 ¦ \sqrt{3+2\sqrt2}
    -2 ¦ \sqrt[3]{-8}
    3 ¦ \log_2 8
    2\ln 2 ¦ \ln 4
    10 ¦ \binom{5}{2}
    120 ¦ 5!
    2\pi ¦ 2 pi
    2i ¦ (1+i)^2
    \frac{1}{2} - \frac{i}{2} ¦ \frac{1}{1+i}
    -1 ¦ e^{i\pi}
    2^{2^{100}} ¦ 2^{2^{100}}
    x^2+2x+1 ¦ (x+1)²
    (a+5)(b+2) ¦ ab+2a+5b+10
    \cot x ¦ \frac{\cos x}{\sin x}
    \sin 2\theta ¦ 2\sin θ\cos θ
    \sqrt{ab} ¦ \sqrt{a}\sqrt{b}
    \frac{n(n-1)}{2} ¦ \binom{n}{2}
    n2^{n-1} ¦ \frac{n \cdot 2^n}{2}
    5 ¦ x = 5
    7 ¦ a + b = 7
    7 ¦ 3 + 4 = 7
    x^2+1 ¦ p(x) = 1 + x^2
    x = 5 ¦ 5 = x
    y = 2x + 3 ¦ 2x - y + 3 = 0
    5x - 7y + 4 = 0 ¦ -10x + 14y = 8
    1,-2 ¦ -2 \text{ and } 1
    1,-2 ¦ x = -2 \text{ or } x = 1
    1,-2 ¦ x_1 = -2, x_2 = 1
    1 \pm \sqrt{19} ¦ 1-\sqrt{19}, 1+\sqrt{19}
    \{1\pm\sqrt{5},-2\} ¦ -2, 1+\sqrt5, 1-\sqrt5
    (1, 2), (-1, 2) ¦ (\pm 1, 2)
    \left( 3, \frac{\pi}{2} \right) ¦ (3, π/2)
    (1,2) ¦ x = 1, y = 2
    (1,2) ¦ (x, y) = (1, 2)
    x = 1, y = 2 ¦ y = 2, x = 1
    x \in [-2,7] ¦ [-2, 7]
    [-2,7] ¦ -2 \le x \le 7
    (2,\infty) ¦ x > 2
    (2,\infty) ¦ \{x \mid 2 < x\}
    (-\infty, 2) \cup (3, \infty) ¦ x > 3 \text{ or } x < 2
    (2,12) \cup (12,102) ¦ (12, 102) \cup (2, 12)
    x \ne 1 ¦ \mathbb{R} \setminus \{1\}
    (-\infty, \infty) ¦ \text{all real numbers}
    \begin{pmatrix} 1/5 \\ -2 \end{pmatrix} ¦ \begin{bmatrix} 0.2 \\ -2 \\ \end{bmatrix}
    \begin{pmatrix} 1/5 \\ -2 \end{pmatrix} ¦ \frac15 \left(\begin{array}{c} 1 \\ -10 \end{array}\right)
    \begin{pmatrix} 1 \\ 2 \\ 3 \end{pmatrix} ¦ \langle 1, 2, 3 \rangle
    52_8 ¦ 52_{8}
    \text{Evelyn} ¦ evelyn
    \text{ellipse} ¦ an ellipse
    \text{(C)} ¦ C
    C ¦ \textbf{(C) } 12
    12 ¦ \textbf{(C)}\ 12
    4:30 \text{ p.m.} ¦ 4:30 PM
    \lceil n/2 \rceil ¦ \lfloor (n+1)/2 \rfloor
    \lfloor n^2/4 \rfloor ¦ \lfloor n/2 \rfloor \lceil n/2 \rceil
    \lfloor x \rfloor + 1 ¦ \lfloor x + 1 \rfloor
    (-1)^n ¦ (-1)^{-n}
    (1,2) ¦ y = 2, x = 1
    (2,0) ¦ r = 2, \phi = 0
    x = 1, y = 2 ¦ \begin{cases} x = 1 \\ y = 2 \end{cases}
    x = 1, y = 2 ¦ \begin{aligned} x &= 1, \\ y &= 2 \end{aligned}
    (1,\infty) ¦ \left\{ x \in \mathbb{R} \,\middle|\, x > 1 \right\}
    (0,1) \cup (2,3) ¦ (0,1) U (2,3)
    \emptyset ¦ \text{no real solutions}
    f(x) = x ¦ f(x) = x \text{ for all } x \in \mathbb{R}
    f(x) = 0 ¦ f(x) \equiv 0 \quad \forall x
    \log_2 3 ¦ \log_23
    \frac13 ¦ 0.\dot{3}
    \frac12 ¦ {1 \over 2}
    42 ¦ \hspace{2mm} \texttt{42}
    42 ¦ ₹\mathsf{42}
    12 ¦ 12 \text{ meters squared}
    12 ¦ 12 \text{ (apples)}
    B ¦ \text{B: 5}
    5 ¦ 5 km/min
    5 ¦ max = 5
    6 ¦ \gcd(12, 18)
    36 ¦ \operatorname{lcm}(12, 18)
    \max(a, b) ¦ \max\{b, a\}
    2 ¦ \min(3, 2, \pi)
    3 ¦ 3 \pmod{7}
    3 ¦ x \equiv 3 \pmod 7
    3 \pmod{7} ¦ 3
    x \equiv 3 \pmod{7} ¦ x ≡ -4 (mod 7)
    n \equiv 1, 3 \pmod{6} ¦ n \equiv 3 \mod 6 \text{ or } n \equiv 1 \mod 6
""")

DIFFERENT = pairs(r"""
    7 ¦ 3 4
    5 ¦ 2(3)
    2 ¦ 2k
    2 ¦ 2 m
    2 ¦ 2 abc
    2 ¦ 2\sqrt{3}
    3 ¦ 3, 5, 7
    5 ¦ 5 \text{ million}
    5 ¦ 5 \text{ or more}
    5 ¦ 5 \text{ or } 6
    5 ¦ 5 squared
    5 ¦ \pm 5
    5 ¦ x > 5
    5 ¦ 5!
    5 ¦ 5\text{i}
    2 ¦ 2mg
    5 ¦ 5\unknown
    5 ¦ 2x + 3y = 5
    7 ¦ 6 = 7
    0 ¦ 5x - 7y + 11z + 4 = 0
    0 ¦ x + y = 0
    0 ¦ 10^{-30}
    0 ¦ e^{-1000}
    10^{-7} ¦ 2 \times 10^{-7}
    .0000672 ¦ 0.000067
    \frac{1}{2^{99}} ¦ \frac{1}{2^{98}}
    \frac{\pi}{10^{40}} ¦ \frac{e}{10^{40}}
    \frac{1}{2004!} ¦ \frac{1}{2006!}
    2^{1000} ¦ 2^{1000} + 1
    2^{2^{100}} ¦ 2^{2^{101}}
    10^{200} ¦ \sqrt{10^{400} + 1}
    1 ¦ 0.9999999
    1 ¦ 1.0000001
    \frac{1}{3} ¦ 0.33
    \pi ¦ \frac{355}{113}
    10\% ¦ 0.1\%
    5 \text{ cm} ¦ 5 \text{ m}
    52_8 ¦ 52
    52_8 ¦ 52_9
    3R^2 ¦ 3r^2
    x ¦ |x|
    x ¦ \sqrt{x^2}
    f(x) ¦ f(y)
    x = 5 ¦ y = 5
    x = 5 ¦ 2x = 10
    x + y < 1 ¦ x + y > 1
    (-2, 2) ¦ x^2 < 4
    (1,2) ¦ (2,1)
    (1,2) ¦ [1,2]
    (-2,1) ¦ -2,1
    (3,4] ¦ 3 < x < 4
    (1,234) ¦ 1234
    1,2 ¦ 1,2,2
    x = 1, y = 2 ¦ x = 2, y = 1
    x = 1, y = 2 ¦ 2, 1
    (0,9) \cup (9,36) ¦ (0,36)
    \begin{pmatrix} 1 & 2 \\ 3 & 4 \end{pmatrix} ¦ \begin{pmatrix} 1 & 3 \\ 2 & 4 \end{pmatrix}
    \infty ¦ -\infty
    \text{east} ¦ seat
    \text{even} ¦ \text{not even}
    \text{(C)} ¦ \text{(B)}
    \text{(C)} ¦ B, C
    4:30 ¦ 2:15
    \lceil n/2 \rceil ¦ \lfloor n/2 \rfloor + 1
    \lfloor n^2/4 \rfloor ¦ \lceil n^2/4 \rceil - 1
    \lfloor n/100 \rfloor ¦ \lfloor n/200 \rfloor
    \lceil x \rceil ¦ \lfloor x \rfloor + 1
    \lfloor x \rfloor ¦ x
    (-1)^n ¦ 1
    (1,2) ¦ y = 1, x = 2
    (1,2) ¦ x = 1 \text{ or } y = 2
    5 ¦ 5 \text{ (or more)}
    5 ¦ 5 \text{ (million)}
    f(x) = x ¦ f(x) = x \text{ for all } x > 0
    A ¦ A : B
    \max(a, b) ¦ \min(a, b)
    \max(x, 5000) ¦ 5000
    3 ¦ 10 \bmod 7
    n \equiv 3 \pmod{7} ¦ 3
    x \equiv 3 \pmod{7} ¦ x \equiv 3 \pmod{5}
    x \equiv 3 \pmod{7} ¦ x \equiv 3, 4 \pmod{7}
    x \equiv 1, 2 \pmod{3} ¦ x \equiv 1, y \equiv 2 \pmod{3}
    n ¦ n \bmod 2
    4:30 \text{ p.m.} ¦ 4:30 \text{ a.m.}
""")


SAME.append(("-5", "\N{MINUS SIGN}5"))


def is_right(gold, answer):
    gold, answer = read(gold), read(answer)
    assert gold is not None
    return answer is not None and equal(gold, answer)


@pytest.mark.parametrize(("gold", "answer"), SAME)
def test_another_spelling_is_right(gold, answer):
    assert is_right(gold, answer)


@pytest.mark.parametrize(("gold", "answer"), DIFFERENT)
def test_another_value_is_wrong(gold, answer):
    assert not is_right(gold, answer)


@pytest.mark.parametrize("text", ["", r"\frac{1}{", "1/0", "(1, 2", "3 +", r"\int_0^1 x", "(" * 2000])
def test_text_that_is_not_wholly_understood_has_no_value(text):
    assert read(text) is None


def spellings(number):
    top, bottom = number.numerator, number.denominator
    return st.sampled_from(
        [f"{top}/{bottom}", rf"\frac{{{top}}}{{{bottom}}}", rf"x = \dfrac{{{3 * top}}}{{{3 * bottom}}}"]
    )


@seeded
@given(st.fractions(), st.integers(0, 300), st.data())
def test_fractions_are_equal_exactly_when_they_are(number, exponent, data):
    near = number + Fraction(1, 10**exponent)
    gold = data.draw(spellings(number))
    assert is_right(gold, data.draw(spellings(number)))
    assert not is_right(gold, data.draw(spellings(near)))


@seeded
@given(st.integers(-30, 30), st.integers(-30, 30), st.integers(1, 60))
def test_a_product_equals_its_expansion_and_nothing_near_it(a, b, exponent):
    product, expansion = f"(x + {a})(x + {b})", f"x^2 + {a + b}x + {a * b}"
    assert is_right(product, expansion)
    assert not is_right(product, f"{expansion} + 10^{{-{exponent}}}x")


@seeded
@given(st.lists(st.integers(-99, 99), min_size=2, max_size=5, unique=True), st.data())
def test_order_matters_in_a_point_and_not_in_a_list(numbers, data):
    shuffled = data.draw(st.permutations(numbers))
    gold, answer = (", ".join(map(str, items)) for items in (numbers, shuffled))
    assert is_right(gold, answer)
    assert is_right(f"({gold})", f"({answer})") == (shuffled == numbers)
    assert not is_right(str(numbers[0]), answer)
