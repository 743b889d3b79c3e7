"""How cost grows with size, on liftmq alone: `python -m bench.scale`. `__main__` lists the trials."""
