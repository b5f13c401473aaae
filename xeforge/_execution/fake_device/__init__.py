"""Makes torch and Triton answer as the target GPU would, on a machine that has none."""
