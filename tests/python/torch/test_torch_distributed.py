"""Two ranks on loopback. Each runs this file as a program."""

import copy
import os
import subprocess
import sys

import torch
from torch import distributed, nn
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh
from torch.distributed.tensor.debug import CommDebugMode
from torch.testing import assert_close

import onepass.torch
from torch_helpers import kernel_calls


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.norm = nn.LSTM(4, 8, batch_first=True), nn.LayerNorm(8)
        self.bias = nn.Parameter(torch.randn(8))

    def forward(self, x):
        return onepass.bias_gate_gelu(self.norm(self.lstm(x)[0]), self.bias)


def check_data_parallel(rank):
    stock, x = Model(), torch.randn(4, 5, 4)
    fused = copy.deepcopy(stock)
    assert len(onepass.torch.fuse(fused).fused) == 2
    parallel = nn.parallel.DistributedDataParallel(fused)
    for _ in range(2):
        for model, batch in ((stock, x), (parallel, x.chunk(2)[rank])):
            model.zero_grad()
            model(batch).square().mean().backward()
            torch.optim.SGD(model.parameters(), 0.1).step()
        with torch.no_grad(), kernel_calls() as calls:
            assert_close(parallel(x), stock(x), rtol=1e-4, atol=1e-4)
        assert calls == ["lstm", "layer_norm"]


def check_sharded_rows():
    mesh = init_device_mesh("cpu", (2,))
    x, other, gamma = torch.randn(6, 5, 8), torch.randn(6, 5, 8), torch.randn(8)
    for axis in (0, 1):
        sharded = [distribute_tensor(t, mesh, [Shard(axis)]) for t in (x, other)]
        sharded.append(distribute_tensor(gamma, mesh, [Replicate()]))
        for function in (
            lambda a, b, g: onepass.layer_norm(a, g, g, return_stats=True),
            lambda a, b, g: [onepass.rms_norm(a, b)],
            lambda a, b, g: onepass.add_layer_norm(a, b, g),
            lambda a, b, g: [onepass.add_rms_norm(a, b, None, bias=g, return_sum=False)],
            lambda a, b, g: [
                onepass.bias_gate_gelu(a, g),
                onepass.gated_activation(a, activation="silu", up=b),
            ],
            lambda a, b, g: onepass.add_rms_norm_dynamic_quant(a, b, g, smooth_scale1=g),
            lambda a, b, g: onepass.add_layer_norm_dynamic_quant(a, b, g, rotate=True),
            lambda a, b, g: onepass.activation_dynamic_quant(a, g, activation="gelu", up=b),
            lambda a, b, g: [onepass.dequantize(*onepass.dynamic_quant(a))],
        ):
            with CommDebugMode() as traffic:
                results = function(*sharded)
            assert traffic.get_total_counts() == 0
            for result, expected in zip(results, function(x, other, gamma), strict=True):
                if expected is not None:
                    assert result.placements == (Shard(axis),)
                    assert torch.equal(result.full_tensor(), expected)
    by_columns = distribute_tensor(x, mesh, [Shard(2)])
    assert torch.equal(onepass.layer_norm(by_columns).full_tensor(), onepass.layer_norm(x))
    by_samples = distribute_tensor(x, mesh, [Shard(0)]).requires_grad_()
    for tensor in (by_samples, x.requires_grad_()):
        onepass.rms_norm(onepass.group_norm(tensor, 5)).pow(3).sum().backward()
    assert_close(by_samples.grad.full_tensor(), x.grad)


def test_two_ranks(tmp_path):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    ranks = [
        subprocess.Popen([sys.executable, __file__, str(rank), tmp_path / "store"], env=environment)
        for rank in range(2)
    ]
    try:
        assert [rank.wait(200) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()


if __name__ == "__main__":
    own_rank = int(sys.argv[1])
    distributed.init_process_group("gloo", f"file://{sys.argv[2]}", rank=own_rank, world_size=2)
    torch.manual_seed(0)
    check_data_parallel(own_rank)
    check_sharded_rows()
    distributed.destroy_process_group()
