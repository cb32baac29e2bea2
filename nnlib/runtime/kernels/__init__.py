"""The time loop of a recurrence as one persistent GPU kernel. These modules require Triton and jax-triton.

recurrence_kernel.py is the kernel, codegen.py generates its element-wise step function, tiling.py partitions the work
among thread blocks, and launch.py calls the kernel from JAX. recurrence.py implements the operations of
ops/recurrence/loop.py with the kernel.
"""
