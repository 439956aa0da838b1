"""Statistics on plain arrays, and tables as text."""

import csv
import io

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from espjax import analysis
from espjax.analysis import labels
from espjax.analysis.formatting import number, readable
from espjax.errors import InputError

RATES = np.linspace(0.005, 0.995, 100)


@pytest.mark.parametrize("seeds", [1, 3, 4, 7, 16, 33])
def test_iqm_is_scipys_trimmed_mean(seeds):
    scores = np.random.default_rng(seeds).normal(size=(3, seeds))
    assert analysis.iqm(scores) == pytest.approx(stats.trim_mean(scores, 0.25, axis=-1))


def test_a_diverged_run_ranks_last_and_is_not_dropped():
    assert analysis.iqm([np.nan, 1, 2, 30]) == 1.5
    assert analysis.iqm([np.nan, np.nan, 2, 30]) == -np.inf
    value, low, high = analysis.iqm_interval([np.nan] * 4 + list(range(12)))
    assert (value, low) == (3.5, -np.inf)
    assert value < high < 11


@pytest.mark.parametrize(
    ("draw", "truth"),
    [
        (lambda rng, size: rng.normal(size=size), 0),
        # Twice the integral of the quantile function from 1/4 to 3/4.
        (lambda rng, size: rng.exponential(size=size), 1 - 1.5 * np.log(0.75) + np.log(0.25) / 2),
        (lambda rng, size: np.minimum(rng.random(size), 0.5), 0.4375),
    ],
    ids=["normal", "skewed", "ceiling"],
)
def test_iqm_intervals_cover_the_true_value_with_16_seeds(draw, truth):
    _, low, high = analysis.iqm_interval(draw(np.random.default_rng(0), (600, 16)))
    assert 0.92 <= np.mean((low <= truth) & (truth <= high)) <= 0.98


@pytest.mark.parametrize(
    "draw",
    [
        lambda rng, size: rng.normal(size=size),
        lambda rng, size: rng.normal(10 * (rng.random(size) < 0.7)),
        lambda rng, size: np.minimum(rng.random(size), 0.3),
    ],
    ids=["normal", "two modes", "ceiling"],
)
def test_an_interval_from_five_seeds_rarely_misses(draw):
    rng = np.random.default_rng(0)
    truth = stats.trim_mean(draw(rng, 200_000), 0.25)
    _, low, high = analysis.iqm_interval(draw(rng, (1000, 5)))
    given = ~np.isnan(low)
    assert given.mean() > 0.8
    assert np.mean(((low <= truth) & (truth <= high))[given]) >= 0.92


def test_five_seeds_get_the_t_interval_of_a_trimmed_mean():
    # Winsorised, they are 2, 2, 3, 4, 4, whose squared deviations sum to 4. Three are kept.
    margin = stats.t.ppf(0.975, 2) * np.sqrt(4 / (3 * 2))
    assert analysis.iqm_interval([1.5, 2, 3, 4, 4.5]) == pytest.approx((3, 3 - margin, 3 + margin))
    equal = analysis.iqm_interval([500] * 5)
    table = pd.DataFrame([[5, *equal]], columns=["seeds", "iqm", "low", "high"])
    assert np.isnan(equal[1:]).all() and "all 5 equal" in analysis.to_markdown(table)


def outcomes(seeds):
    """A sample for each number of successes, [seeds + 1, seeds], and their chances by rate."""
    wins = np.arange(seeds + 1)
    return 1.0 * (np.arange(seeds) < wins[:, None]), stats.binom.pmf(wins, seeds, RATES[:, None])


@pytest.mark.parametrize("seeds", [5, 8, 12, 13, 16, 50])
@pytest.mark.parametrize(("failure", "success"), [(0, 1), (9, 500), (-200, -13)])
def test_iqm_intervals_cover_every_rate_of_success(seeds, failure, success):
    samples, chances = outcomes(seeds)
    value, low, high = analysis.iqm_interval(failure + (success - failure) * samples)
    truth = failure + (success - failure) * np.clip(2 * RATES[:, None] - 0.5, 0, 1)
    table = pd.DataFrame({"seeds": seeds, "iqm": value, "low": low, "high": high})
    printed = readable(table)["95% interval"].str.startswith("[").to_numpy(bool)
    assert printed[1:-1].all() and (printed.all() or (seeds < 13 and success != 1))
    assert (chances * (printed & ((truth < low) | (high < truth)))).sum(axis=1).max() <= 0.05
    assert not ((value < low) | (high < value)).any()


@pytest.mark.parametrize("seeds", [5, 8])
def test_improvement_intervals_cover_every_two_rates_of_success(seeds):
    samples, chances = outcomes(seeds)
    each = [[analysis.probability_of_improvement([(a, b)]) for b in samples] for a in samples]
    _, low, high = np.moveaxis(each, -1, 0)
    truth = (0.5 + np.subtract.outer(RATES, RATES) / 2)[..., None, None]
    covered = np.einsum("pa,qb,pqab->pq", chances, chances, (low <= truth) & (truth <= high))
    assert covered.min() >= 0.92 and covered.mean() >= 0.95


def test_seeds_that_all_agree_leave_doubt_until_there_are_13():
    assert analysis.iqm_interval(np.ones(8)) == pytest.approx((1, 2 * 0.025 ** (1 / 8) - 0.5, 1))
    for seeds, printed in (8, "(all 8 equal)"), (12, "(all 12 equal)"), (13, "[500.0, 500.0]"):
        value, low, high = analysis.iqm_interval([500] * seeds)
        row = {"method": "a", "task": "b", "seeds": seeds, "iqm": value, "low": low, "high": high}
        assert value == low == high == 500
        assert f"a & 500.0 {printed}" in analysis.to_latex(
            pd.DataFrame([row | {"best": False}])
        ).replace("{[}", "[")
    assert analysis.iqm_interval([np.nan] + [500] * 7) == (500, -np.inf, 500)


@pytest.mark.parametrize(("seeds", "outside"), [(5, 0), (8, 0), (9, 1), (16, 3), (100, 39)])
def test_a_medians_interval_is_the_narrowest_pair_of_ranks_that_covers(seeds, outside):
    assert 2 * stats.binom.cdf(outside + 1, seeds, 0.5) > 0.05
    assert 2 * stats.binom.cdf(outside, seeds, 0.5) <= (0.05 if seeds > 5 else 0.0626)
    estimate = analysis.median_interval(np.arange(seeds)[::-1])
    assert estimate == ((seeds - 1) / 2, outside, seeds - 1 - outside)


def test_the_median_is_the_ordinary_one():
    assert analysis.median_interval([4, 4, 8, 8, 24, 24, 24, 24]).value == 16
    assert analysis.median_interval([4, 8, np.inf, np.inf]).value == np.inf


def test_an_interval_is_the_same_alone_and_beside_others():
    scores = np.random.default_rng(0).normal(size=(300, 7))
    assert np.transpose(analysis.iqm_interval(scores))[9] == pytest.approx(
        analysis.iqm_interval(scores[9])
    )


def test_the_bootstrap_keeps_each_stratum_at_its_size():
    noise = np.arange(8) * 1e-9
    assert analysis.iqm_interval(noise, 1 + noise) == pytest.approx((0.5, 0.5, 0.5))
    assert analysis.iqm_interval([0, 1] * 8).low < 0.25


def test_a_stratum_with_more_seeds_weighs_no_more():
    few, many = [np.nan, 3, 9, 20], [1, 2, 4, 5, 6, 7, 8, 30]
    twice = np.nan_to_num([*few, *few, *many], nan=-np.inf)
    assert analysis.iqm(few, many) == pytest.approx(stats.trim_mean(twice, 0.25))
    assert analysis.iqm_interval(np.arange(8) * 1e-9, np.ones(40)) == pytest.approx((0.5,) * 3)


def test_an_interval_does_not_depend_on_the_order_of_seeds():
    scores = np.random.default_rng(0).normal(size=16)
    assert analysis.iqm_interval(scores) == analysis.iqm_interval(scores[::-1])


def test_too_few_seeds_give_no_interval_and_none_are_refused():
    few, many = [1, 2, 3, 4], range(9)
    for _, low, high in (
        analysis.iqm_interval(few, many),
        analysis.probability_of_improvement([(few, many)]),
        analysis.performance_profile([few], 2),
    ):
        assert np.isnan([low, high]).all()
    with pytest.raises(InputError, match="no seeds"):
        analysis.iqm([])


def test_probability_of_improvement_counts_pairs_and_averages_environments():
    rng = np.random.default_rng(0)
    pairs = [(rng.integers(5, size=n), rng.integers(4, size=m)) for n, m in [(6, 9), (20, 5)]]
    wins = [np.mean([(a > b) + (a == b) / 2 for a in x for b in y]) for x, y in pairs]
    assert analysis.probability_of_improvement(pairs).value == pytest.approx(np.mean(wins))
    assert analysis.probability_of_improvement([([np.nan], [-1e9, np.nan])]).value == 0.25


def test_a_few_seeds_that_do_not_overlap_leave_doubt():
    value, low, high = analysis.probability_of_improvement([(range(5, 10), range(5))])
    assert (value, high) == (1, pytest.approx(1))
    assert 0.5 < low < 0.8
    reverse = analysis.probability_of_improvement([(range(5), range(5, 10))])
    assert reverse == pytest.approx((0, 0, 1 - low))
    value, low, high = analysis.probability_of_improvement([([500] * 16, [500] * 16)])
    assert 0.35 < low < value == 0.5 < high < 0.65


def test_improvement_intervals_cover_the_true_value_with_16_seeds():
    truth = stats.norm.cdf(1 / np.sqrt(2))
    samples = np.random.default_rng(0).normal([[1], [0]], size=(400, 2, 16))
    _, low, high = np.transpose([analysis.probability_of_improvement([pair]) for pair in samples])
    assert 0.92 <= np.mean((low <= truth) & (truth <= high)) <= 0.98


def test_a_profile_weighs_environments_equally_and_has_an_exact_band():
    profile = analysis.performance_profile([[1, 2, np.nan, 4], [0, 3]], [-5, 2, 4])
    assert profile.value == pytest.approx([(3 / 4 + 1) / 2, (1 / 4 + 1 / 2) / 2, 0])
    exact = stats.binomtest(3, 16).proportion_ci(method="exact")
    assert analysis.performance_profile([range(16)], 12)[1:] == pytest.approx(tuple(exact))


def test_labels_differ_even_where_values_print_alike():
    def names(settings):
        return [labels.joined("dqn", own) for own in labels.distinct(settings)]

    assert names([{"agent.a": 1, "agent.b": b} for b in (2, 3)]) == ["dqn b=2", "dqn b=3"]
    many = [{f"agent.{name}": value for name in "abcde"} for value in (1, 2)]
    assert names(many) == ["dqn a=1 …", "dqn a=2 …"]
    maps = [{"env.map": "." * 99 + end} for end in "ST"]
    assert len(set(names(maps))) == 2 and names(maps[::-1]) == names(maps)[::-1]


def test_exported_text_stays_text():
    table = pd.DataFrame(
        {
            "setting": ["=1+1", "a_b|<i>*c*\n[d](e)", r"[\x{y} 5% & $"],
            "iqm": [-76.54, 1234.56, np.nan],
            "low": [-np.inf, np.nan, np.nan],
            "high": [0.5, np.nan, np.nan],
        }
    )
    assert list(csv.reader(io.StringIO(analysis.to_csv(table))))[1][:2] == ["'=1+1", "-76.54"]
    assert analysis.to_markdown(table).splitlines()[:4] == [
        "| setting | iqm | 95% interval |",
        "| --- | ---: | ---: |",
        "| =1+1 | -76.54 | [-inf, 0.5000] |",
        r"| a_b\|\<i\>\*c\* [d\](e) | 1,235 | too few seeds |",
    ]
    latex = analysis.to_latex(table).splitlines()
    assert latex[:3] == [r"\begin{tabular}{lrr}", r"\toprule", r"setting & iqm & 95\% interval \\"]
    assert latex[4] == r"=1+1 & $-$76.54 & {[}$-$inf, 0.5000] \\"
    assert latex[6] == r"{[}\textbackslash{}x\{y\} 5\% \& \$ & -- & -- \\"


def test_numbers_keep_four_significant_digits_at_any_scale():
    written = {0.0002: "0.0002000", -0.012345: "-0.01235", 9.99996: "10.00", 123456.7: "123,457"}
    written |= {0.0: "0", 2e-7: "2.000e-07", -3.14159e12: "-3.142e+12", -np.inf: "-inf"}
    assert {value: number(value) for value in written} == written
    latex = analysis.to_latex(pd.DataFrame({"setting": "rate=1.000e-05", "iqm": [-2e-7, 3e12]}))
    assert r"rate=1.000e-05 & $-$$2.000\times10^{-7}$" in latex
    assert r"$3.000\times10^{12}$" in latex
