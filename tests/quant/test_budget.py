import math
from itertools import product

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ragbag.quant.budget import Choice, Frontier, most_accurate_within, smallest_that_holds, smallest_within

choices = st.lists(
    st.builds(Choice, st.just("any"), st.integers(1, 40), st.floats(0, 1)), min_size=1, max_size=4
)
menus = st.dictionaries(st.sampled_from("abcd"), choices, min_size=1)


def size(plan):
    return sum(choice.nbytes for choice in plan)


@given(menus, st.integers(0, 120))
def test_a_size_budget_gives_the_lowest_worst_error_of_all_plans_that_fit(menu, budget):
    plan = most_accurate_within(menu, budget).values()
    plans = list(product(*menu.values()))
    if fitting := [other for other in plans if size(other) <= budget]:
        assert size(plan) <= budget
        assert max(c.error for c in plan) == min(max(c.error for c in other) for other in fitting)
    else:
        assert size(plan) == min(map(size, plans))


@given(menus, st.floats(0, 1))
def test_an_error_budget_gives_each_entry_its_smallest_choice_within_it(menu, limit):
    for name, choice in smallest_within(menu, limit).items():
        if within := [other for other in menu[name] if other.error <= limit]:
            assert choice in within
            assert choice.nbytes == min(other.nbytes for other in within)
        else:
            assert choice.error == min(other.error for other in menu[name])


def test_bytes_that_the_worst_table_cannot_use_go_to_the_others():
    menu = {
        "large": [Choice("int4", 100, 0.1), Choice("int8", 200, 0.01)],
        "small": [Choice("int4", 1, 0.05), Choice("int8", 2, 0.005), Choice("fp32", 8, 0)],
    }
    plan = most_accurate_within(menu, 150)
    assert (plan["large"].dtype, plan["small"].dtype) == ("int4", "fp32")


def together(plan):
    return math.hypot(*(choice.error for choice in plan))


@given(menus)
def test_no_plan_beats_the_frontier_in_both_size_and_error(menu):
    frontier = Frontier(menu)
    plans = [frontier[index].values() for index in range(len(frontier))]
    assert [together(plan) for plan in plans] == pytest.approx(frontier.errors)
    assert [size(plan) for plan in plans] == sorted({size(plan) for plan in plans})
    for rival in product(*menu.values()):
        assert any(size(p) <= size(rival) and together(p) <= 1.005 * together(rival) + 1e-100 for p in plans)


LONG_MENU = {
    str(part): [Choice("int4", 10 + part, 0.1 / (1 + part % 7)), Choice("fp32", 80 + 8 * part, 0.0)]
    for part in range(30)
}


@pytest.mark.parametrize("misjudged", [0.3, 1.0, 3.0])
def test_measuring_corrects_predictions_that_are_off_in_either_direction(misjudged):
    frontier, measured = Frontier(LONG_MENU), []

    def measure(index):
        measured.append(index)
        return misjudged * frontier.errors[index]

    best = int((misjudged * frontier.errors > 0.03).sum())
    assert smallest_that_holds(frontier, 0.03, measure) == best
    assert len(measured) <= 3


@pytest.mark.parametrize("failing", [0.0301, math.inf])
def test_a_search_backs_off_until_a_plan_holds_however_wrong_the_predictions(failing):
    frontier = Frontier(LONG_MENU)
    last = len(frontier) - 1
    assert smallest_that_holds(frontier, 0.03, lambda index: failing * (index < last - 1)) >= last - 1
    assert smallest_that_holds(frontier, 0.03, lambda index: failing) == last
