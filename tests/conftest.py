import gc
import os

import jax
import pytest

from jaxreplay._ops import platform

pytest.register_assert_rewrite("support")

jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_numpy_dtype_promotion", "strict")
# Tracing makes many objects that live on, and Python's usual setting would keep searching them all.
gc.set_threshold(100_000, 50, 100)
# Under pytest the stack is deep, and JAX would copy it into every operation.
jax.config.update("jax_traceback_in_locations_limit", 0)
# The tests run many tiny programs once, so their time goes into compiling. This skips LLVM's
# optimizations and, where JAX still has it, uses XLA's older and quicker code generator.
if "JAXREPLAY_TEST_OPTIMIZED" not in os.environ:
    jax.config.update("jax_disable_most_optimizations", True)
    if jax.__version_info__[:2] == (0, 10):
        with pytest.MonkeyPatch.context() as patch:  # child processes compile as for users
            patch.setenv(
                "XLA_FLAGS",
                "--xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1",
            )
            jax.jit(lambda: 0)()


def pytest_addoption(parser):
    parser.addoption("--path", choices=["gpu", "tpu"], help="run that platform's code on the CPU")


def pytest_configure(config):
    platform.FORCED = config.getoption("--path")
    # Workers and later runs share what was compiled. A half-written entry is compiled anew.
    jax.config.update("jax_compilation_cache_dir", str(config.rootpath / ".pytest_cache" / "jax"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    jax.config.update("jax_persistent_cache_min_entry_size_bytes", -1)
    config.addinivalue_line("filterwarnings", "ignore:Error reading persistent compilation cache")


def pytest_runtest_setup(item):
    if item.get_closest_marker("recent") and jax.__version_info__ < (0, 10, 2):
        pytest.skip("needs JAX 0.10.2")
    if item.get_closest_marker("devices") and jax.device_count() < 4:
        pytest.skip("needs 4 devices")
