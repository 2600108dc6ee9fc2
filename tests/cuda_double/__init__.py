"""A double of the CUDA runtime, through which the GPU branches run on a machine with no GPU.

It stands in for `cupy`, for `torch.cuda` as copy/torch_cuda.py sees it, and for `libcuda`.

- A `Machine` has several GPUs, and a `Process` may open a context only on its own. A thread belongs
  to the process that started it, and a finalizer to the process that made it.
- Device memory is host memory that the process has allocated or mapped through IPC. The real
  kernels run on it, built for the host.
- Copies, kernels and NCCL transfers wait on their streams until something waits for them.
  Meanwhile their destinations hold `POISON`, so a read before a synchronise gets wrong bytes.
- A copy may not cross the edge of a page-locked region, and each copy is recorded.

It says nothing about speed, NVRTC's code, graph capture or NCCL's own transports. Torch's
operations on a "GPU" tensor run at once, and host code that reads device memory is not caught.
"""
