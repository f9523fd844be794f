import ast
import sys
from pathlib import Path

import pytest

import eval_pipeline.targets


@pytest.mark.parametrize("script", ["worker.py", "hooks/sitecustomize.py"])
def test_scripts_for_the_application_interpreter_need_only_python_3_9(script):
    source = (Path(eval_pipeline.targets.__file__).parent / script).read_text()
    nodes = list(ast.walk(ast.parse(source, feature_version=(3, 9))))
    modules = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    modules += [name.name for node in nodes if isinstance(node, ast.Import) for name in node.names]
    assert {module.partition(".")[0] for module in modules} <= sys.stdlib_module_names
