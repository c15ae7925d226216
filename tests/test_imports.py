"""The import contracts leave out imports for type checking. A reader must follow those too, so this counts them."""

from graphlib import TopologicalSorter

import grimp


def test_no_module_imports_itself_by_way_of_others():
    graph = grimp.build_graph("kvbaton", exclude_type_checking_imports=False, cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    order = list(TopologicalSorter(imports).static_order())  # a cycle raises, with its modules in the message
    assert order.index("kvbaton.engine.runner.runner") < order.index("kvbaton.llm.llm")
