import graphlib

import grimp


def test_no_files_import_each_other_in_a_circle():
    """Imports inside functions count; those for type names alone do not."""
    graph = grimp.build_graph("weldnn", exclude_type_checking_imports=True, cache_dir=None)
    imported = {
        module: graph.find_modules_directly_imported_by(module) - {module} for module in graph.modules
    }
    assert len(list(graphlib.TopologicalSorter(imported).static_order())) == len(graph.modules) > 100
