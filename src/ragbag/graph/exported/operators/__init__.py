"""One module for each family of torch's operators. Importing one enters its rules in the registry.

To add an operator, write one function in its family's module, with `@lowers`, as `hardshrink` does in
activations.py. Its parameters before the `/` take torch's arguments by position. The others must have the
names and defaults of the operator's schema, and a call with any other argument is refused. The result is cast
to the exported type, and its shape is checked against the example's. In-place forms need no code. Pass
`view=True` if the result shares its operand's memory, and raise `Refused` for a use that would be wrong.

Then add a line to the family's function in tests/graph/exported/test_operators.py, which compares it with
torch at several sizes and checks that the rows of a batch stay independent. List it in docs/graphs.md.
"""

from ragbag.graph.exported.operators import (
    activations,
    arithmetic,
    attention,
    convolutions,
    copies,
    creation,
    indexing,
    joins,
    lookups,
    norms,
    products,
    recurrent,
    reductions,
    scalars,
    trigonometry,
    views,
)

FAMILIES = (
    *(activations, arithmetic, attention, convolutions, copies, creation, indexing, joins),
    *(lookups, norms, products, recurrent, reductions, scalars, trigonometry, views),
)
