import os

import jax
import pytest

pytest.register_assert_rewrite("model", "history")

jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_numpy_dtype_promotion", "strict")
# The tests run many tiny programs once, so their time goes into compiling. This skips LLVM's
# optimizations only: XLA still fuses and places copies as it does for users.
jax.config.update("jax_disable_most_optimizations", "JAXREPLAY_TEST_OPTIMIZED" not in os.environ)
