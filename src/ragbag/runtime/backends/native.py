from ragbag.kernels.bag_operator import BagOperator
from ragbag.runtime.operator import OperatorContext


def lookup_operator(context: OperatorContext) -> BagOperator:
    return BagOperator(context.parts.tables, context.description, context.costs, context.threads)
