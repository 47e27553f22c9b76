from tests.inline_programs import as_marked, run  # noqa: F401
