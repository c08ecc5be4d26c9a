"""Golds as college textbooks and science answer keys write them."""

import re
from pathlib import Path

import pytest

from rewards.maths_checks import boxed, is_right, pairs, with_one_number_changed

GOLDS = Path(__file__).with_name("textbook_golds.txt").read_text(encoding="utf-8").splitlines()

SAME = pairs(r"""
    y^{\prime \prime}+4 y=0 ¦ y'' + 4y = 0
    y^{\prime}=2 x y^{2} ¦ \frac{dy}{dx} = 2y^2x
    $y=\frac{1}{4} e^{2 x}(3 \cos 5 x-\sin 5 x)$ ¦ y(x) = \frac34 e^{2x}\cos(5x) - \frac{e^{2x}}{4}\sin(5x)
    $y=c_{1} e^{-3 x}+c_{2} x e^{-3 x}$ ¦ (c_1 + c_2 x)e^{-3x}
    $y=c_{1} e^{x}+c_{2}$ ¦ y = C_1 e^x + C_2
    \frac{x^{3}}{3}+C ¦ \frac13 x^3 + c
    \frac{1}{2} m \dot{x}^{2} ¦ \frac{m\dot x^2}{2}
    \ddot{\theta}=-\frac{g}{\ell} \sin \theta ¦ -\frac{g\sin\theta}{\ell}
    \left(n+\frac{1}{2}\right) \hbar \omega ¦ ħω(n + 1/2)
    \frac{q}{4 \pi \varepsilon_{0} r^{2}} \hat{\mathbf{r}} ¦ \frac{1}{4\pi\epsilon_0}\frac{q}{r^2}\hat r
    \frac{3}{2} k_{B} T ¦ 1.5 k_\mathrm{B} T
    \sqrt{2 G M_{\odot} / R} ¦ \sqrt{\frac{2GM_\odot}{R}}
    v_{\max }=2 \omega ¦ v_{\text{max}} = \omega \cdot 2
    \hat{a}^{\dagger} \hat{a}+\frac{1}{2} ¦ \hat a^\dagger \hat a + \frac12
    3 \mathbf{i}-4 \mathbf{j} ¦ 3\hat{i} - 4\hat{j}
    3 \mathbf{i}-4 \mathbf{j}+\mathbf{k} ¦ \langle 3, -4, 1 \rangle
    2 \hat{\imath}+5 \hat{\jmath} ¦ 5\hat{j} + 2\hat{i}
    \|\vec{v}\|=\sqrt{29} ¦ \sqrt{29}
    \vec{a} \times \vec{b}=(3,-6,2) ¦ \langle 3, -6, 2 \rangle
    { }_{8} P_{3}=336 ¦ 336
    \limsup_{n \to \infty} a_{n}=4 ¦ 4
    -1./3 ¦ -\frac13
    2.*np.pi/5. ¦ \frac{2\pi}{5}
    np.arcsin(10/13) ¦ \sin^{-1}\frac{10}{13}
    1.e-4 ¦ 10^{-4}
    4.5e33 ¦ 4.5 \times 10^{33} \text{ erg/s}
    \sum_{n=1}^{\infty} \frac{x^{n}}{n} ¦ \sum\limits_{k=1}^\infty \frac1k x^k
    y=\sum_{m=0}^{\infty}(-1)^{m} x^{2 m} ¦ \sum_{n \ge 0} (-x^2)^n
    \prod_{k=2}^{n}\left(1-\frac{1}{k}\right) ¦ \prod_{j=2}^n \frac{j-1}{j}
    \int_{0}^{t} \sin \tau f(t-\tau) d \tau ¦ \int_0^t f(t-u)\sin(u)\,\mathrm{d}u
    \int_{0}^{2} \int_{0}^{x} x y d y d x ¦ \int_0^2\!\int_0^x yx\,dy\,dx
    \lim _{x \rightarrow 2^{-}} f(x)=5 ¦ 5
    \lim _{h \rightarrow 0} \frac{e^{h}-1}{h} ¦ \lim_{t\to0} (e^t-1)/t
    y=1-x+\frac{1}{2} x^{2}+\cdots ¦ 1 - x + \frac{x^2}{2} + \dots
    2, 5, 10, \ldots ¦ 2,5,10,...
    \{1,2, \ldots, 40\} ¦ \{1, 2, \dots, 40\}
    $x=4$ or $x=-9$ ¦ -9, 4
    $a=2$ and $b=5$ ¦ b = 5,\ a = 2
    Maximum of $\frac{1}{2}$ at $x=-2$ ¦ \text{maximum of } 0.5 \text{ at } x = -2
    $y=\frac{2}{x-1}$ on $(1, \infty)$ ¦ y = \frac{-2}{1-x} \text{ on } (1,\infty)
    $t=\frac{\ln 3}{0.04} \approx 27.47$ years ¦ 27.47
    $t=\frac{\ln 3}{0.04} \approx 27.47$ years ¦ 25\ln 3
    \sqrt{72}=6 \sqrt{2} \approx 8.485 ¦ 6\sqrt2
    a=b=c=4 ¦ a = 4, b = 4, c = 4
    \simeq 4.6 \times 10^{9} \mathrm{yr} ¦ 4.6e9
    \sim 10^{5} ¦ 100000
    \begin{cases}x & x<2 \\ 7 & x>2\end{cases} ¦ \begin{cases}x, & \text{if } x<2 \\ 7, & 2<x\end{cases}
    f(x)=\begin{cases}x & x<2 \\ 7-x & x \geq 2\end{cases} ¦ \begin{cases}x & x<2 \\ 7-x & x \geq 2\end{cases}
    \left[\begin{array}{rr}1 & -2 \\ 0 & 3\end{array}\right] ¦ \begin{pmatrix} 1 & -2 \\ 0 & 3 \end{pmatrix}
    9.81 \mathrm{~m} / \mathrm{s}^{2} ¦ 9.81
    9.81 \mathrm{~m} / \mathrm{s}^{2} ¦ 9.81\ \text{m s}^{-2}
    9.81 m/s^2 ¦ 9.81 \text{ m/s}^2
    9.81 m/s^2 ¦ 9.81
    298 K ¦ 298
    8.314 J/(mol K) ¦ 8.314 \text{ J mol}^{-1}\text{K}^{-1}
    6.626 \times 10^{-34} \mathrm{~J} \cdot \mathrm{s} ¦ 6.626e-34
    -285.8 \mathrm{~kJ} / \mathrm{mol} ¦ -285.8 kJ/mol
    220 \, \Omega ¦ 220
    4.7 \mathrm{k} \Omega ¦ 4.7 \text{ kΩ}
    4.7 \mathrm{k} \Omega ¦ 4.7
    15 \mu \mathrm{F} ¦ 15 µF
    15 \mu \mathrm{F} ¦ 15
    5890 \AA ¦ 5890 Å
    5890 \AA ¦ 5890
    -40^{\circ} \mathrm{C} ¦ -40 °C
    938 \mathrm{MeV} / c^{2} ¦ 938
    \left[\mathrm{OH}^{-}\right]=2.5 \times 10^{-3} \mathrm{M} ¦ 0.0025
    \Delta G^{\circ}=-32.9 \mathrm{~kJ} ¦ -32.9
    \mathrm{pH}=4.74 ¦ 4.74
    H2SO4 ¦ \mathrm{H_2SO_4}
    \mathrm{Ca}(\mathrm{OH})_{2} ¦ Ca(OH)₂
    \mathrm{Fe}^{3+} ¦ \text{Fe}^{3+}
    (F) 144 ¦ F
    (F) 144 ¦ 144
    J ¦ \textbf{(J)}\ 12
    E ¦ \text{(E)}
    I ¦ \text{I}
    K ¦ (K)
    P ¦ P. 12 kg
    ACD ¦ A, C, D
    A, C ¦ C \text{ and } A
    $120,240$ ¦ 120, 240
    120, 240 ¦ 120,240
    0 . \overline{27} ¦ \frac{3}{11}
    {} ¦ \varnothing
    12 m ¦ 12
    3^{4} \equiv 1(\bmod 5) ¦ 1
    y=f(x)=x^{2} ¦ x^2
    No, it tends to $\frac{1}{2}$ from below ¦ \text{no, it tends to } 0.5 \text{ from below}
    $x^{2}+3 x y=c$ ¦ x^2 + 3xy = C
    $y=c e^{2 x}$ ¦ y = Ce^{2x}
    e^{x} y=3 ¦ 2e^x y - 6 = 0
    \frac{d x}{d t}=a-2 x ¦ \dot{x} = a - 2x
    \frac{d^{2} y}{d x^{2}}=2 y ¦ y'' = 2y
    f^{\prime}(x)=3 x^{2} ¦ y' = 3x^2
    2 \langle x\rangle ¦ \langle x\rangle \cdot 2
    T \propto a^{3 / 2} ¦ T \propto a^{1.5}
    X \sim N(50,4^{2}) ¦ X \sim N(50, 16)
    min at $x=1 / 2$ ¦ \text{min at } x=\frac12
    converges to $\frac{3}{7}$ ¦ \frac37
    (a) $\frac{1}{2}$ (b) $30$ ¦ \text{(a) } 0.5, \text{ (b) } 30
    2 \sum_{n=1}^{\infty} \frac{x^{n}}{n} ¦ \sum_{n=1}^\infty \frac{2x^n}{n}
    \frac{1}{2} \int_{0}^{t} e^{s} d s ¦ \int_0^t \frac{e^s}{2}ds
    True ¦ \text{true}
    None ¦ \text{none}
    Does not exist ¦ \text{does not exist}
    DNE ¦ \text{Does not exist}
    See the figure above. ¦ \text{See the figure above}
    2\unknown{3} ¦ \displaystyle 2\,\unknown{3}.
    $\left(\dfrac{1}{2} \star x\right)$ ¦ \(( \frac12\star{x} )\)
""")

DIFFERENT = pairs(r"""
    y^{\prime}=4 x ¦ y = 4x
    y^{\prime}=4 x ¦ y'' = 4x
    m \dot{x} ¦ m x
    m \dot{x} ¦ m \ddot{x}
    \hbar \omega ¦ h \omega
    2 \vec{v} ¦ 2 \hat{v}
    \vec{a} \times \vec{b} ¦ \vec{b} \times \vec{a}
    \vec{a} \times \vec{b} ¦ \vec{a} \cdot \vec{b}
    3 \mathbf{i}-4 \mathbf{j} ¦ \langle -4, 3 \rangle
    \frac{x^{3}}{3}+C ¦ \frac{x^3}{3}
    c x+C ¦ c x + c
    3 c ¦ 3 C
    \frac{\pi^2}{6} ¦ \sum_{n=1}^\infty \frac{1}{n^2}
    \frac{1}{2} ¦ \int_0^1 x\,dx
    \sum_{n=1}^{\infty} x^{n} ¦ \prod_{n=1}^\infty x^n
    \sum_{n=1}^{\infty} x^{n} ¦ \sum_{x=1}^\infty x^n
    \int_{0}^{1} f(x) d x ¦ \int_1^0 f(x)\,dx
    \lim _{x \rightarrow 0^{+}} f(x) ¦ \lim_{x \to 0^-} f(x)
    1+x+x^{2}+\cdots ¦ 1 + x + x^2
    2, 5, 10, \ldots ¦ 2, 5, 10
    2, 5, 10, \ldots ¦ 5, 2, 10, \ldots
    $x=4$ or $x=-9$ ¦ 4
    Maximum of $12$ at $x=-2$ ¦ -2
    Maximum of $12$ at $x=-2$ ¦ \text{Minimum of } 12 \text{ at } x=-2
    All real numbers except $x=6$ ¦ 6
    Diverges by the ratio test, since $L=2$ ¦ 2
    $x=5$ is extraneous, so there is no solution ¦ 5
    $y=\frac{2}{x-1}$ on $(1, \infty)$ ¦ (1, \infty)
    a=b=c=4 ¦ c = 4
    \frac{x-1}{2}=\frac{y+3}{4}=\frac{z}{6} ¦ \frac{z}{6}
    \frac{x-1}{2}=\frac{y+3}{4}=\frac{z}{6} ¦ \frac{x-1}{2} = \frac{z}{6}
    \begin{cases}x & x<2 \\ 7 & x \geq 2\end{cases} ¦ \begin{cases}7 & x<2 \\ x & x \geq 2\end{cases}
    \begin{cases}x & x<2 \\ 7 & x \geq 2\end{cases} ¦ \begin{cases}x & x \le 2 \\ 7 & x > 2\end{cases}
    a_{n}=3^{n}, n \geq 1 ¦ a_n = 3^n, n > 1
    \lesssim 0.3 ¦ 0.3
    45 \mathrm{~cm}^{3} ¦ 45 \text{ cm}^2
    9.81 \mathrm{~m} / \mathrm{s}^{2} ¦ 9.81 \text{ m/s}
    5 \mathrm{~mW} ¦ 5 \text{ MW}
    4.7 \mathrm{k} \Omega ¦ 4.7\,\Omega
    2 \Omega ¦ 2
    -40^{\circ} \mathrm{C} ¦ -40 \text{ K}
    12 \text{ m/s to the left} ¦ 12 \text{ m/s to the right}
    2 x \equiv 3 \pmod{7} ¦ 3x \equiv 3 \pmod 7
    3^{4} \equiv 1(\bmod 5) ¦ 3^5 \equiv 1 \pmod 5
    f(1)=f(3)=5 ¦ f(1) = 5
    $12 m$ ¦ 12
    \frac{d y}{d x}=2 ¦ \frac{dy}{dt} = 2
    \Gamma(2 x) ¦ 2\Gamma(x)
    2 \prod_{k=1}^{n} a_{k} ¦ \prod_{k=1}^n 2a_k
    \sum_{n=1}^{\infty} \frac{x^{n}}{n} ¦ \sum_{n=1}^\infty \frac{2x^n}{n}
    T \propto a^{2} ¦ T = a^2
    (a) 12 (b) 30 ¦ (a) 30 (b) 12
    5 ¦ x \not= 5
    5 ¦ x != 5
    5 ¦ \neg x = 5
    5 ¦ x \ll y = 5
    B ¦ \text{(B) is wrong}
    6<w<2 ¦ 7<w<2
    w=\sqrt{6 x}=\sqrt{7 x} ¦ w=\sqrt{7 x}=\sqrt{7 x}
    CO ¦ Co
    NO ¦ ON
    H2O ¦ H2O2
    G ¦ H
    G ¦ G \text{ or } H
    ACD ¦ A, C
    2\unknown{3} ¦ 2
    2\unknown{3} ¦ 2\other{3}
    \frac{12}{3 \star} ¦ \frac{1}{23 \star}
    e^{x \star y} ¦ e^x \star y
""")


def without_dollars(gold):
    return re.sub(r"(?<!\\)\$", "", gold)


def test_every_gold_is_right_for_itself():
    layouts = (boxed, lambda gold: boxed(without_dollars(gold)), "<answer>{}</answer>".format)
    assert [gold for gold in GOLDS if not all(is_right(gold, layout(gold)) for layout in layouts)] == []


@pytest.mark.slow
@pytest.mark.parametrize("layout", [boxed, "<answer>{}</answer>".format], ids=["boxed", "tagged"])
def test_no_gold_is_right_with_one_number_changed(layout):
    changes = [(gold, changed) for gold in GOLDS for changed in with_one_number_changed(gold)]
    assert [changed for gold, changed in changes if is_right(gold, layout(changed))] == []


@pytest.mark.parametrize(("gold", "answer"), SAME)
def test_another_spelling_is_right(gold, answer):
    assert is_right(gold, boxed(answer))


@pytest.mark.parametrize(("gold", "answer"), DIFFERENT)
def test_another_value_is_wrong(gold, answer):
    assert not is_right(gold, boxed(answer))
