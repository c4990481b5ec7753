"""Each type of rule check: by hand, on two grids, in two units, and without reading later rows."""

import tomllib
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import ad_companion as adc
from ad_companion.core.model_files import load_model
from ad_companion.data.preprocessing.pipeline import preprocess
from ad_companion.data.rule_language import Rule, iter_leaf_rules
from ad_companion.data.site.schema import Site, read_site
from ad_companion.data.site.variables import Variable
from ad_companion.detectors.rules import RuleSet, generalize_to_kinds, load_paper_rules, select_applicable_rules

NAN = np.nan
VARIABLES = {
    "t": Variable(kind="temperature", unit="°C"),
    "soil": Variable(kind="soil temperature", unit="°C"),
    "rh": Variable(kind="humidity", unit="%"),
    "rain": Variable(kind="rain", unit="mm", form="total"),
}
FROST_TEMPLATE = "{ sensor = 't', check = 'crossings', around = '0 °C', over = '%s', at_least = %s }"
DAMP = "{ sensor = 'rh', check = 'level', above = '90 %' }"


def parse_rule(text):
    return Rule(**tomllib.loads(f"rule = {{ {text} }}")["rule"])


def make_frame(step="1h", **columns):
    frame = pd.DataFrame(columns, dtype=float)
    return frame.set_axis(pd.date_range("2025-01-01", periods=len(frame), freq=step))


def fit_rule(text, frame, variables=VARIABLES):
    return RuleSet({"r": parse_rule(text)}, variables).fit(frame)


def format_firing(text, step="1h", **columns):
    """Return one character for each row: X if the rule fires, a dot if it does not, and a dash if it has no score."""
    frame = make_frame(step, **columns)
    scores = fit_rule(text, frame).score(frame)["r"]
    return "".join(np.select([scores.isna(), scores >= 0.5], ["-", "X"], "."))


@pytest.mark.parametrize(
    ("text", "columns", "expected"),
    [
        ("check = 'level', above = '5 °C'", {"t": [4, 5, 6, NAN]}, "..X-"),
        ("check = 'level', at_least = '41 °F'", {"t": [4, 5, 6]}, ".XX"),
        ("check = 'level', below = '278.15 K'", {"t": [4, 5, 6]}, "X.."),
        ("check = 'band', above = '60 %', below = '5 %'", {"rh": [4, 5, 30, 60, 61]}, "X...X"),
        ("check = 'cumulative', over = '3 h', above = '2 cm'", {"rain": [8, 8, 4, 9, 0, NAN, 21]}, "...X.-X"),
        ("check = 'cumulative', over = '3 h', below = '1 mm'", {"rain": [0, 0, 0, 2, NAN, 0, 0, 0]}, "--X.---X"),
        ("check = 'persistence', over = '3 h', above = '97 %'", {"rh": [98, 98, 98, 97, 98, 98, 98]}, "--X...X"),
        ("check = 'persistence', over = '2 h', below = '0 °C'", {"t": [-1, -1, 1, -1, NAN, -1, -1]}, "-X..--X"),
        ("check = 'crossings', over = '4 h', around = '75 %', above = 2", {"rh": [70, 80, 70, 80, 75, 80]}, "...XX."),
        ("check = 'range', over = '3 h', above = '9 °F'", {"t": [0, 3, 5, 9, 9, 9]}, "...X.."),
        ("check = 'step', over = '2 h', above = '5 °C'", {"t": [0, 3, 6, 8, 0]}, "--X.X"),
        ("check = 'step', over = '1 h', signed = true, below = '-5 °C'", {"t": [0, 9, 0, -1]}, "-.X."),
        ("check = 'step', over = '1 h', above = '50 % of span'", {"t": [0, 0, 4, 10, 10]}, "-..X."),
        ("check = 'offset', over = '3 h', above = '2 °C'", {"t": [1, 1, 1, 4, 4, 4]}, "--.XX."),
        ("check = 'z-score', over = '3 h', above = 3", {"t": [1, 2, 3, 5.1, 3, -99]}, "--.X.."),
        ("check = 'peak ratio', over = '2 h', above = 3", {"rh": [1, 3, 6, 14, 0, 0, 5]}, "-..X..-"),
        ("check = 'constant', over = '3 h'", {"rh": [1, 2, 2, 2, 2, 3]}, "--.XX."),
        ("check = 'constant', over = '2 h', below = '1 %'", {"rh": [1, 1.5, 3]}, "-X."),
    ],
)
def test_check_matches_a_case_worked_by_hand(text, columns, expected):
    (sensor,) = columns
    assert format_firing(f"sensor = '{sensor}', {text}", **columns) == expected


def test_difference_check_matches_a_case_worked_by_hand():
    text = "sensor = 'soil', check = 'difference', minus.kind = 'temperature', below = '1 °C'"
    assert format_firing(text, soil=[5, 5, 5, 5], t=[3, 4.5, 5.9, NAN]) == ".XX-"
    assert format_firing(f"{text}, signed = true", soil=[5, 5, 5], t=[3, 4.5, 9]) == ".XX"


def test_all_and_any_match_a_case_worked_by_hand():
    columns = {"t": [1, -1, 1, 1, 1, NAN], "rh": [95, 95, 95, 80, 95, 95]}
    parts = f"[{FROST_TEMPLATE % ('3 h', 2)}, {DAMP}]"
    assert format_firing(f"check = 'all', parts = {parts}", **columns) == "..X..-"
    assert format_firing(f"check = 'any', parts = {parts}", **columns) == "XXXXXX"


def test_event_check_matches_a_case_worked_by_hand():
    temperatures = [1, 2, 9, 9, 3, 4, 5, 6, NAN]  # two rows a day; the event is on the second day
    text = "sensor = 't', check = 'event', dates = [2025-01-02]"
    assert format_firing(text, "12h", t=temperatures) == "........-"
    assert format_firing(f"{text}, both_sides = true", "12h", t=temperatures) == "XX..XXXX-"
    rules = fit_rule(text, make_frame("12h", t=temperatures))
    assert list(rules.score(make_frame("12h", t=[-50, 8, 10]))["r"]) == [0, 0, 1]


def test_format_1_event_bounds_are_migrated_to_the_right_parts():
    # Fitted on t = 1, 2, 9, 9, 3, 4, -5, -5, 20, 20 at two rows a day, with events on the days of the 9s, -5s and 20s:
    #   "warm" is the event of the 9s, with both_sides.
    #   "nested" is any(t above 5 °C, all(the event of the -5s, "warm" again), the event of the -5s again).
    #   "hot" is the event of the 20s.
    # The repeated -5s set both_sides = false explicitly. The file has one entry for each of the three distinct checks.
    rules = load_model(Path(__file__).parent / "fixtures" / "format_1_rule_set.adc", RuleSet, {})
    bounds = {
        (name, part_index): (part_bounds.low["t"], part_bounds.high["t"])
        for name, bounds_by_part in rules.event_bounds_.items()
        for part_index, part_bounds in bounds_by_part.items()
    }
    assert bounds == {
        ("warm", 0): (9, 9),
        ("nested", 1): (-5, np.inf),
        ("nested", 2): (9, 9),
        ("nested", 3): (-5, np.inf),
        ("hot", 0): (-np.inf, 20),
    }
    is_firing = rules.score(make_frame("12h", t=[-6, 0, 9, 21])) >= 0.5
    assert is_firing.to_dict("list") == {
        "warm": [True, True, False, True],
        "nested": [True, False, True, True],
        "hot": [False, False, False, True],
    }


def test_score_matches_eq_11():
    frame = make_frame(t=[0, 2, 4])  # the standard deviation is 2
    scores = fit_rule("sensor = 't', check = 'level', above = '1 °C'", frame).score(frame)
    np.testing.assert_allclose(scores["r"], 1 / (1 + np.exp([0.5, -0.5, -1.5])))


RULE_TEXTS = {
    "level": "sensor = 't', check = 'level', above = '4 °C'",
    "band": "sensor = 't', check = 'band', above = '41 °F', below = '-3 °C'",
    "cumulative": "sensor = 'rain', check = 'cumulative', over = '3 h', above = '20 mm'",
    "persistence": "sensor = 't', check = 'persistence', over = '2 h', above = '0 °C'",
    "crossings": "sensor = 't', check = 'crossings', around = '0 °C', over = '1 d', at_least = 5",
    "range": "sensor = 't', check = 'range', over = '6 h', above = '5 °C'",
    "step": "sensor = 't', check = 'step', over = '1 h', above = '2 °C'",
    "span": "sensor = 't', check = 'step', over = '1 h', above = '17.3 % of span'",
    "offset": "sensor = 't', check = 'offset', over = '24 h', above = '4 °C'",
    "z-score": "sensor = 't', check = 'z-score', over = '24 h', above = 1.5",
    "peak ratio": "sensor = 't', check = 'peak ratio', over = '24 h', above = 1.01",
    "constant": "sensor = 't', check = 'constant', over = '1 h'",
    "difference": "sensor = 'soil', check = 'difference', minus.sensor = 't', below = '1 °C'",
    "event": "sensor = 't', check = 'event', dates = [2025-01-05]",
    "all": f"check = 'all', parts = [{FROST_TEMPLATE % ('1 d', 3)}, {DAMP}]",
    "any": f"check = 'any', parts = [{FROST_TEMPLATE % ('1 d', 8)}, {DAMP}]",
}
RULES = {name: parse_rule(text) for name, text in RULE_TEXTS.items()}
every_rule = pytest.mark.parametrize("rule_name", RULES)


@cache
def simulate_weather():
    """Return ten-minute readings that change every half hour. They are integers, so many lie exactly on a limit."""
    rng = np.random.default_rng(0)
    half_hour_count = 1500
    temperatures = (4 * np.sin(np.arange(half_hour_count) / 7.6) + rng.normal(0, 1, half_hour_count)).round()
    temperatures[200:210] = 11
    temperatures[900] = 12
    half_hourly = {
        "t": temperatures,
        "soil": rng.integers(-2, 3, half_hour_count),
        "rh": rng.integers(80, 100, half_hour_count),
        "rain": rng.poisson(1, half_hour_count),
    }
    index = pd.date_range("2025-01-01 00:10", periods=3 * half_hour_count, freq="10min")
    return pd.DataFrame({name: np.repeat(values, 3) for name, values in half_hourly.items()}, index, dtype=float)


def score_raw_readings(raw, step="30 min", variables=VARIABLES):
    readings = preprocess(raw, Site(variables=variables, preprocessing={"step": step})).readings
    return RuleSet(RULES, variables).fit(readings[:"2025-01-15"]).score(readings)


@cache
def score_weather(step="30 min"):
    return score_raw_readings(simulate_weather(), step)


@every_rule
def test_rule_fires_at_the_same_times_on_grids_of_10_and_30_minutes(rule_name):
    coarse_firing = score_weather()["2025-01-03":][rule_name] >= 0.5
    fine_firing = score_weather("10 min")[rule_name][coarse_firing.index] >= 0.5
    assert 0 < coarse_firing.mean() < 1
    # The preceding window ends one step before the row, so on the finer grid it includes more recent readings.
    tolerance = 0.03 if rule_name in ("offset", "z-score", "peak ratio") else 0
    assert (coarse_firing != fine_firing).mean() <= tolerance


@pytest.mark.parametrize("converted_names", [["t"], ["t", "soil"]])
def test_scores_are_the_same_in_fahrenheit(converted_names):
    raw = simulate_weather().assign(**{name: simulate_weather()[name] * 1.8 + 32 for name in converted_names})
    variables = VARIABLES | {name: VARIABLES[name].model_copy(update={"unit": "°F"}) for name in converted_names}
    scores = score_raw_readings(raw, variables=variables)
    assert (scores >= 0.5).equals(score_weather() >= 0.5)
    np.testing.assert_allclose(scores, score_weather(), atol=1e-6)


@pytest.mark.parametrize("end", ["2025-01-18 07:00", "2025-01-19 13:20", "2025-01-25 00:10"])
def test_appending_rows_changes_no_earlier_score(end):
    weather = simulate_weather()
    raw = weather.mask(np.random.default_rng(1).random(weather.shape) < 0.4)
    raw.loc["2025-01-17":"2025-01-20", "t"] = NAN
    prefix_scores = score_raw_readings(raw[:end])
    assert prefix_scores.equals(score_raw_readings(raw)[: len(prefix_scores)])


@every_rule
def test_rule_has_no_score_during_an_outage(rule_name):
    raw = simulate_weather().copy()
    raw["2025-01-20 12:10":"2025-01-24"] = NAN
    assert score_raw_readings(raw)[rule_name]["2025-01-20 12:30":"2025-01-24 23:30"].isna().all()


def test_missing_sensor_does_not_suppress_the_others_of_its_kind():
    frame = make_frame(a=[NAN, 1], b=[9, NAN])
    variables = {"a": VARIABLES["t"], "b": Variable(kind="Temperature ", unit="°C")}  # case and spaces are ignored
    rules = fit_rule("kind = 'temperature', check = 'level', above = '5 °C'", frame, variables)
    assert list(rules.score(frame)["r"] >= 0.5) == [True, False]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "sensor = 'rian', check = 'cumulative', over = '1 h', above = '1 mm'",
            r"rules\.r\.sensor: .*Did you mean 'rain'",
        ),
        ("kind = 'Humid', check = 'level', above = '1 %'", r"rules\.r\.kind: .*Did you mean 'humidity'"),
        ("sensor = 't', check = 'level', above = '5 m/s'", r'rules\.r\.above: m/s cannot .* "1 °C"'),
        ("sensor = 't', check = 'level', above = '5 C'", r'rules\.r\.above: .* "1 °C"'),
        ("sensor = 't', check = 'level', above = 5", r"rules\.r\.above: a bare number"),
        ("sensor = 't', check = 'level', above = '5,5 °C'", r"rules\.r\.above: .*not a number"),
        ("sensor = 'rh', check = 'level', above = '5 degrees'", r'rules\.r\.above: .* "1 %"'),
        ("sensor = 'rh', check = 'level', above = '5 bananas'", r"rules\.r\.above: 'bananas' is not a unit"),
        ("sensor = 'rh', check = 'level', above = '__import__(1)'", r"rules\.r\.above: .*not a number"),
        ("sensor = 'rh', check = 'z-score', over = '1 d', above = '3 %'", r"rules\.r\.above: .*bare number"),
        ("sensor = 'rain', check = 'level', above = '10 mm/h'", r'rules\.r\.check: .*"cumulative"'),
        ("sensor = 't', check = 'cumulative', over = '1 h', above = '1 °C'", r"rules\.r\.check: .*total"),
        ("sensor = 't', check = 'range', over = '5 m', above = '1 °C'", r"rules\.r\.over: .*duration"),
        ("sensor = 't', check = 'range', above = '1 °C'", r"rules\.r: .*needs `over`"),
        ("sensor = 't', check = 'level', over = '1 h', above = '1 °C'", r"rules\.r: `over` has no meaning"),
        ("sensor = 't', check = 'level', abov = '1 °C'", r"rules\.r\.abov: .*Did you mean 'above'"),
        ("sensor = 't', check = 'levle', above = '1 °C'", r"rules\.r\.check: .*'level'"),
        ("sensor = 't', check = 'step', over = '1 h', below = '-5 °C'", r"rules\.r\.below: .*signed = true"),
        ("sensor = 't', check = 'band', above = '1 °C', below = '9 °C'", r"rules\.r\.below: .*outside"),
        ("sensor = 't', check = 'difference', minus.sensor = 'rh', below = '1 °C'", r"rules\.r\.minus: % cannot"),
        (f"check = 'all', parts = [{DAMP}, {DAMP.replace('rh', 'hr')}]", r"rules\.r\.parts\.1\.sensor"),
    ],
)
def test_invalid_rule_error_names_its_key_and_a_correction(tmp_path, text, message):
    lines = [
        f"variables.{name} = {{ kind = '{variable.kind}', unit = '{variable.unit}', form = '{variable.form}' }}"
        for name, variable in VARIABLES.items()
    ]
    (tmp_path / "site.toml").write_text("\n".join([*lines, f"rules.r = {{ {text} }}"]), encoding="utf-8")
    with pytest.raises(ValueError, match=message):
        read_site(tmp_path / "site.toml")


def test_window_shorter_than_the_grid_step_is_rejected():
    with pytest.raises(ValueError, match=r"rules\.r\.over: this grid needs 1 h"):
        format_firing("sensor = 'rain', check = 'cumulative', over = '10 min', above = '1 mm'", rain=[1, 2])


def test_paper_rule_sets_are_complete_use_every_check_and_apply_to_the_simulator():
    rules_by_site = load_paper_rules()
    rule_counts = {site_name: len(rules) for site_name, rules in rules_by_site.items()}
    assert rule_counts == {"P1": 5, "P2": 7, "P3": 17, "P4": 4, "P5": 3}

    all_rules = [rule for rules in rules_by_site.values() for rule in rules.values()]
    used_checks = {part.check for rule in all_rules for part in [rule, *iter_leaf_rules(rule)]}
    assert used_checks == {rule.check for rule in RULES.values()}

    variables = adc.load_dataset("sim-site", scale=0.1).site.variables
    for rules in rules_by_site.values():
        assert select_applicable_rules(rules, variables, pd.Timedelta("30min")) == rules


def test_generalized_rule_applies_to_a_site_with_the_same_kinds_of_sensor():
    other_variables = {
        "air": Variable(kind="temperature", unit="°F"),
        "ground": Variable(kind="soil temperature", unit="K"),
    }
    generalized = {name: generalize_to_kinds(rule, VARIABLES) for name, rule in RULES.items()}
    applicable_rules = select_applicable_rules(generalized, other_variables, pd.Timedelta("30min"))
    assert set(generalized) - set(applicable_rules) == {"cumulative", "all", "any"}
