"""What a decision's words say, read back against its arrays."""

import re

import numpy as np
import pytest

import espjax
from espjax.explanations.evidence import margin
from espjax.explanations.explanation import Explanation
from espjax.explanations.table import Terms

NAMES = tuple("abcdefghijklmnopqrstuvwxyz")


def by_hand(delta, theta, gap=None, measured=None, error=0.0, more=(), **terms):
    """Explanations of "go" against "stay", with features named a, b, c and so on."""
    delta, theta = np.float32(delta), np.float32(theta)
    worth, count, shape = delta * theta, delta.shape[-1], delta.shape[:-1]
    for_winner = worth * np.sign(worth.sum(axis=-1, keepdims=True))
    # One shape for all single cases, so that the MSX compiles once.
    padded = np.pad(for_winner, [(0, 0)] * len(shape) + [(0, 26 - count)])
    masks = (np.asarray(fn(padded))[..., :count] for fn in (espjax.ops.msx, espjax.ops.msx_minus))
    values = np.float32(10 + (worth.sum(axis=-1) if gap is None else gap)), np.full(shape, 10, "f")
    terms = Terms(**{"discounts": (0.99,) * count, "units": ("",) * count} | terms)
    checks = ()
    if measured is not None:
        checks = np.array(measured, float), np.full(delta.shape, error), np.full(shape, 64)
    actions = np.zeros(shape, int), np.ones(shape, int)
    arrays = *actions, *values, delta, 0 * delta, theta, *masks, *checks
    return Explanation(NAMES[:count], ("go", "stay"), terms, *arrays, **dict(more))


@pytest.mark.parametrize(
    ("why", "expected"),
    [
        (
            ([2, -1, 1], [1, -1, -0.5]),
            'The agent prefers "go" to "stay" by 2.50. It expects "go" to bring 2.00 more "a" '
            '(worth +2.00). On the other hand, it expects "go" to bring 1.00 more "c" (worth '
            "-0.500). In its view, the reason (+2.00) outweighs the drawback (-0.500). Amounts "
            "are discounted by 0.99 a step. Nothing was checked",
        ),
        (([1, 0], [1, 1]), "It sees no drawback."),
        (([1] * 7, [1] * 6 + [-5.5]), "It has 3 smaller reasons (+3.000)."),
        (([1, 1], [-2, 1]), 'not prefer "go". It prefers "stay" by 1.00. It expects "stay" to'),
        (([0, 0], [1, 1]), '"go" and "stay" the same. It expects the same future after either.'),
        (([1e-7, 0], [1, 1], 0), "It is a tie"),
        (([1, 0], [1, 1], -1), 'prefers "stay" to "go" by 1.00. No set of features accounts'),
        (([1, 0], [1, 1], None, [0, 0]), "(worth +1.00); played out, there is no difference."),
        (([1, 0], [1, 1], None, [1, 0], 0.5), "which 64 rollouts left unresolved."),
        (([1, 0], [1, -1], None, [1, 3], 0.01), 'misses that "go" brings about 3.00 more "b"'),
    ],
)
def test_the_sentence_says_what_is_the_case(why, expected):
    assert expected in by_hand(*why).sentence


@pytest.mark.parametrize(
    ("terms", "expected"),
    [
        ({"units": ("m/s", "", "")}, '2.00 m/s more "a"'),
        ({"later": "random"}, "Later actions are random."),
        ({"known_weights": (-1.0, 1.5, np.nan)}, '"a" at +1.00 where the rewards give -1.00.'),
    ],
)
def test_the_sentence_keeps_to_the_terms_of_the_run(terms, expected):
    assert expected in by_hand([2, 1, 1], [1, 1, -2.5], **terms).sentence


def test_grouped_features_are_not_counted_both_as_a_reason_and_as_a_drawback():
    why = by_hand([0.7, 0.115, 0.538], [1, -1, -1], groups=((0, 1),))
    assert "the reason (+0.7000) outweighs both drawbacks (-0.6530)" in why.sentence
    assert "together they are worth +0.5850" in " ".join(repr(why).split())


def test_a_measured_amount_goes_with_its_measured_worth_and_the_belief_beside_it():
    assert (
        'confirms that "go" brings about 0.0120 more "a" (worth +6.96), where the agent expects '
        "0.0200 more (worth +11.6)."
    ) in by_hand([0.02, 0], [580, 1], None, [0.012, 0]).sentence


def test_a_sure_sign_is_stated_though_its_size_is_open():
    why = by_hand([-0.235, 0], [-1, 1], None, [-0.402, 0], 0.025)
    assert why.verdicts[0] == "right sign"
    assert 'Played out, "go" brings about 0.402 ± 0.03 less "a" (worth +0.402)' in why.sentence


def test_a_long_table_keeps_the_largest_rows_and_adds_up_the_rest():
    rows = repr(by_hand(np.ones(26), np.arange(26))).split("\n\n")[1].splitlines()
    assert rows[2].split() == ["z", "1.000", "0", "+1.00", "+25.0", "+25.0", "MSX"]
    assert rows[-3].split() == ["10", "others", "+45.0"]
    assert rows[-1].split() == ["Q", "335.0", "10.00", "+325"]


def test_rounded_rows_add_up_to_a_small_gap():
    rows = repr(by_hand([38.7123, -38.6801], [1, 1])).split("\n\n")[1].splitlines()
    worths, gap = [float(row.split()[5]) for row in rows[2:4]], float(rows[-1].split()[-1])
    assert sum(worths) == pytest.approx(gap, abs=1e-4) and gap == 0.0322


N, ACTION, NAME = r"[-+]?\d[\d.]*(?:e[-+]\d+)?", '"(?P<action>go|stay)"', '"(?P<name>[a-z])"'
BELIEF = rf"expects {ACTION} to bring (?P<believed>{N} \w+) {NAME} \(worth (?P<contribution>{N})\)"
FACT = (
    rf'"(?P<actor>go|stay)" brings(?: (?:"(?P<early>[a-z])"|it) (?P<timing>sooner|later), which '
    rf"discounting counts as)? about (?P<measured>{N}(?: ± (?P<error>{N}))? \w+)"
    rf'(?: "(?P<feature>[a-z])")?'
    rf"(?: \((?:worth (?P<worth>{N}))?(?:; )?"
    rf"(?:(?P<plain>{N} \w+) without discounting|(?P<evens>only the timing differs))?\))?"
)
BESIDE = rf"(?:, where the agent expects (?P<believed>{N} \w+) \(worth (?P<contribution>{N})\))?"
SIDE = r"(?:(?P<against>On the other hand, )|(?P<along>In particular, )|Also, |Still, )?"
GRAMMAR = [
    rf"The agent prefers {ACTION} to \S+ by (?P<gap>{N})",
    rf"It prefers {ACTION} by (?P<gap>{N})",
    rf"{SIDE}it {BELIEF}(?P<unresolved>, which 64 rollouts left unresolved)?",
    rf"{SIDE}it (?P<mistaken>mistakenly) {BELIEF}; played out, {FACT}",
    rf"{SIDE}it (?P<mistaken>mistakenly) {BELIEF}; played out, there is no (?P<none>.*)",
    rf"{SIDE}(?:(?P<confirmed>playing both out confirms that )|played out, )?{FACT}{BESIDE}",
    rf"The agent (?P<misses>misses) that {FACT}",
    rf"It has (?P<smaller>\d+) smaller reasons \((?P<rest>{N})\)(?:, (?P<tally>\d+) of them.*)?",
    rf"In its view, the (?P<count>\d*) ?reasons? \((?P<pro>{N})\) (?:just )?outweighs? "
    rf"(?P<drawbacks>the|both|all \d+) drawbacks? \((?P<con>{N})\)",
    r"It sees no (?P<no_drawback>drawback)",
    rf"Played out, {ACTION} earns about (?P<earns>{N} \w+) return than \S+",
    r"Played out, there is no (?P<no_gap>clear difference|difference) in return .*",
    rf"The features leave (?P<unexplained>{N}) of the return unexplained",
    r"No feature (?P<nothing_sure>differs clearly|was seen to differ)",
    r"It mistakenly weighs (?P<weights>.*)",
    r"By all steps seen, it expects the impossible: (?P<impossible>.*)",
    r'The agent does not prefer "go"|The agent chooses "go"|This is post hoc: .*',
    r"Amounts are discounted by 0.99 a step|Nothing was checked: .*",
]


def agrees(text, value):
    """Whether a number, or an amount such as "0.5 less", is the value to its last digit."""
    number, word = text.split()[0], text.split()[-1]
    digits, _, exponent = number.partition("e")
    unit = 10.0 ** (int(exponent or 0) - len(digits.partition(".")[2]))
    return abs(float(number) * (-1 if word == "less" else 1) - value) <= 0.51 * unit


def check(sentence, why, speaker):
    """Every number and claim of one sentence. `speaker` is the side whose reasons are told."""
    matches = (re.fullmatch(pattern, sentence, re.IGNORECASE) for pattern in GRAMMAR)
    said = {key: text for key, text in next(filter(None, matches)).groupdict().items() if text}
    sides = {"go": why, "stay": why.swapped()}
    one = sides[said.get("action") or said.get("actor") or speaker]
    name = said.get("name") or said.get("feature") or said.get("early")
    i, worths, reach = NAMES.index(name or "a"), one.contributions, margin(len(why.theta))
    against, reasons = worths[worths < 0], np.sort(worths[one.msx])[::-1]
    numbers = {
        "gap": lambda: one.q_gap,
        "believed": lambda: one.delta[i],
        "contribution": lambda: worths[i],
        "measured": lambda: one.measured_delta[i],
        "error": lambda: one.measured_error[i],
        "worth": lambda: one.theta[i] * one.measured_delta[i],
        "plain": lambda: one.undiscounted_delta[i],
        "rest": lambda: reasons[-int(said["smaller"]) :].sum(),
        "count": lambda: len(reasons),
        "pro": reasons.sum,
        "con": against.sum,
        "earns": lambda: one.measured_gap,
        "unexplained": lambda: one.q_gap - worths.sum(),
    }

    def sure(value, error):
        return np.abs(value) > reach * error

    def timing_alone():
        plain, discounted = one.undiscounted_delta[i], one.measured_delta[i]
        is_sooner = (discounted > 0) == (one.terms.ranges[i][0] == 0)
        small = abs(plain) <= abs(discounted) / 2 and 0 in one.terms.ranges[i]
        return small and is_sooner == (said["timing"] == "sooner")

    def each_weight():
        found = re.findall(rf'"(\w)" at ({N}) where the rewards give ({N})', said["weights"])
        pairs = [
            (one.theta[NAMES.index(n)], one.terms.known_weights[NAMES.index(n)], *t)
            for n, *t in found
        ]
        return found and all(
            agrees(a, x) and agrees(b, y) and not 0.5 <= x / y <= 2 for x, y, a, b in pairs
        )

    def each_gvf():
        found = re.findall(rf'({N}) "(\w)" after "(\w+)" \(it is at (\w+) 0\)', said["impossible"])
        gvfs = [(text, sides[a].preferred_gvfs[NAMES.index(n)], end) for text, n, a, end in found]
        return found and all(agrees(t, x) and (x < 0) == (end == "least") for t, x, end in gvfs)

    def side():  # post hoc, the side that earns more; otherwise the one that is spoken for
        return worths[i] * (np.sign(one.q_gap) if one.post_hoc else 1)

    claims = {
        "gap": lambda: one.q_gap > 0,
        "measured": lambda: sure(one.measured_delta[i], one.measured_error[i]),
        "none": lambda: not sure(one.measured_delta[i], one.measured_error[i]),
        "confirmed": lambda: 0.5 <= one.measured_delta[i] / one.delta[i] <= 2,
        "mistaken": lambda: not 0.5 <= one.measured_delta[i] / one.delta[i] <= 2,
        "misses": lambda: one.delta[i] / one.measured_delta[i] < 0.5,
        "unresolved": lambda: one.measured_error[i] > 0 and one.verdicts[i] == "unresolved",
        "against": lambda: side() < 0,
        "along": lambda: side() > 0,
        "pro": lambda: float(said["pro"]) >= -float(said["con"]) and reasons.sum() > -against.sum(),
        "drawbacks": lambda: (
            said["drawbacks"] == {1: "the", 2: "both"}.get(len(against), f"all {len(against)}")
        ),
        "no_drawback": lambda: not len(against),
        "earns": lambda: sure(one.measured_gap, one.measured_gap_error),
        "no_gap": lambda: not sure(one.measured_gap, one.measured_gap_error),
        "nothing_sure": lambda: not sure(one.measured_delta, one.measured_error).any(),
        "timing": timing_alone,
        "evens": lambda: abs(one.undiscounted_delta[i]) <= abs(one.measured_delta[i]) / 2,
        "weights": each_weight,
        "impossible": each_gvf,
    }
    assert all(agrees(said[key], numbers[key]()) for key in said.keys() & numbers), sentence
    assert all(claims[key]() for key in said.keys() & claims), sentence
    return said.keys()


def generated(kind, random, count=1000, features=7):
    """Decisions of all sizes, with beliefs that range from exact to backwards."""
    shape = count, features
    delta = random.normal(size=shape) * 10.0 ** random.integers(-3, 3, (count, 1))
    delta *= random.random(shape) < 0.8
    theta = random.normal(size=shape) * 10.0 ** random.integers(-1, 2, (count, 1))
    theta[::5] = np.sign(delta[::5]) * [1, 1, 1, 1, 1, 1, -4] / (np.abs(delta[::5]) + 1e-9)
    theta *= random.uniform(0.9, 1.1, shape) * (np.abs(theta) < 1e6)
    if kind == "unchecked":
        return by_hand(delta, theta, groups=((0, 1),))
    size = np.abs(delta).max(axis=1, keepdims=True) + 1e-3
    error = size * random.choice([0, 0.01, 0.1], (count, 1)) * np.ones(shape)
    measured = delta * random.choice([1, 1.05, 0.7, 1.9, 3, 0.1, 0, -1], shape)
    measured = (
        np.float32(delta) if kind == "post hoc" else measured + error * random.normal(size=shape)
    )
    gap = (theta * measured).sum(axis=1) * random.choice([1, 1, 0, -1, 3], count)
    gap = np.float32(10 + gap) - np.float32(10)
    more = {
        "undiscounted_delta": measured * random.choice([1, 1.5, 0, -1, np.nan], shape),
        "undiscounted_error": error,
        "measured_gap": gap,
        "measured_gap_error": error[:, 0] * np.abs(theta).max(axis=1),
    }
    terms = {
        "ranges": ((0, np.inf), (-np.inf, 0), *[(-np.inf, np.inf)] * (features - 2)),
        "step_sizes": (1.0,) * features,
        "known_weights": (1.0, -1.0, *[np.nan] * (features - 2)),
        "groups": ((2, 3),),
    }
    if kind == "post hoc":
        more["chosen"] = np.zeros(count, int)
        return by_hand(delta, theta, gap, measured, error, more, post_hoc=True, **terms)
    return by_hand(delta, theta, None, measured, error, more, **terms)


def test_every_claim_of_thousands_of_sentences_is_true_of_the_arrays():
    random, seen, decisions = np.random.default_rng(0), set(), 0
    for kind in "unchecked", "measured", "post hoc":
        for why in generated(kind, random):
            if why.post_hoc or abs(why.q_gap) > 1e-3:  # float32 cannot hold a smaller gap at 10
                speaker = "go" if why.post_hoc or why.q_gap > 0 else "stay"
                for sentence in why.sentence.removesuffix(".").split(". "):
                    seen |= check(sentence, why, speaker)
                decisions += 1
    assert decisions > 2500
    assert seen == {name for pattern in GRAMMAR for name in re.compile(pattern).groupindex}
