from tests.inspecting.conftest import prepared, raysft  # noqa: F401
