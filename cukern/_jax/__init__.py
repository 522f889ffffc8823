"""Operations as a JAX primitive. Only cukern._detours.jax imports this package, and with it JAX."""
