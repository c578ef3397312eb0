"""A builder with one method for each op of the table. The build writes its stub."""

from rocke.core._builder import Builder
from rocke.core._op_methods import method_of, rows_by_method

TableOps = type(
    "TableOps", (Builder,), {name: method_of(name, row) for name, row in rows_by_method().items()}
)
