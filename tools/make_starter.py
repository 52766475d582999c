"""Write course/starter.py from course/solution.py.

    python tools/make_starter.py

A function whose docstring starts with "Step" is the learner's. It keeps that contract, and loses the rest of its body.
"""

import ast
from pathlib import Path

COURSE = Path(__file__).parent.parent / "course"


def blanked(source, first_step=1):
    """The file as a learner has it before that step."""
    lines = source.splitlines(keepends=True)
    functions = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.FunctionDef)]
    for function in sorted(functions, key=lambda function: -function.lineno):
        step, docstring = (ast.get_docstring(function) or "").partition(".")[0].lower(), function.body[0]
        if step.startswith("step ") and int(step.removeprefix("step ")) >= first_step:
            stub = f'{" " * docstring.col_offset}raise NotImplementedError("{step}: write {function.name}")\n'
            lines[docstring.end_lineno : function.end_lineno] = [stub]
    return "".join(lines)


if __name__ == "__main__":
    (COURSE / "starter.py").write_text(blanked((COURSE / "solution.py").read_text()))
