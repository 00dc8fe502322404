from itertools import product

from hypothesis import given
from hypothesis import strategies as st

from ragbag.quant.budget import Choice, most_accurate_within, smallest_within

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
