"""One training step under DistributedDataParallel, on gloo processes over loopback."""

import os

import torch
import torch.distributed as dist


def _step(rank, model, batches, folder, backend):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    store = dist.FileStore(str(folder / "store"), len(batches))
    dist.init_process_group("gloo", store=store, rank=rank, world_size=len(batches))
    # A small bucket has a compiled model split into several graphs, as a large model would be.
    parallel = torch.nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1)
    if backend is not None:
        parallel = torch.compile(parallel, backend=backend)
    for x in (batches[rank - 1], batches[rank]):
        model.zero_grad()
        parallel(x).square().sum().backward()
    torch.save([parameter.grad for parameter in model.parameters()], folder / f"{rank}.pt")
    dist.destroy_process_group()


def distributed_gradients(model, batches, folder, backend=None):
    """Each rank's gradients of the summed squares of the outputs, averaged over the ranks."""
    torch.multiprocessing.spawn(_step, (model, batches, folder, backend), len(batches))
    return [torch.load(folder / f"{rank}.pt") for rank in range(len(batches))]
