"""PyTorch on the simulated GPU. test_python.py runs the inside_*.py files under `opkiln run`."""

import copy
import io

import pytest
import torch
from torch import nn
from torch.nn import functional


def test_tensors_are_on_one_cuda_device():
    made = [torch.ones(2).cuda(), torch.ones(2, device=0), torch.tensor([1.0, 1], device="cuda")]
    assert torch.cuda.is_available() and torch.cuda.device_count() == 1
    assert {x.device for x in made} == {torch.device("cuda:0")} and all(x.is_cuda for x in made)
    assert sum(made).cpu().tolist() == [3, 3] and not made[0].cpu().is_cuda
    assert torch.cuda.get_device_capability() == (8, 6)
    assert torch.cuda.get_device_properties("cuda").multi_processor_count == 82
    with pytest.raises(RuntimeError, match="invalid device ordinal"):
        torch.ones(1, device="cuda:1")


def test_host_and_device_tensors_mix_only_where_they_may_on_a_gpu():
    x, host = torch.arange(4.0, device="cuda"), torch.ones(4)
    assert (x * torch.tensor(2.0))[torch.tensor([3])].item() == 6
    for mixed in (lambda: x + host, lambda: host[x.long()], lambda: host.add_(x.sum())):
        with pytest.raises(RuntimeError, match="same device"):
            mixed()
    with pytest.raises(TypeError, match="convert cuda:0"):
        x.numpy()


def test_views_and_writes_share_memory():
    x, out = torch.zeros(2, 3, device="cuda"), torch.empty(0, device="cuda")
    x.T[1].fill_(5)
    assert torch.add(x, 1, out=out) is out and out.tolist() == [[1, 6, 1]] * 2
    assert out.t_().stride() == (1, 3) and x.view(-1).data_ptr() == x.data_ptr()
    assert torch.empty(3, device="cuda").isnan().all()


def test_a_model_has_the_gradients_that_it_has_on_the_host():
    layers = nn.Conv1d(2, 4, 3), nn.BatchNorm1d(4), nn.RMSNorm(6), nn.Softmax(-1), nn.GRU(6, 3)
    model, x = nn.Sequential(*layers), torch.randn(5, 2, 8)
    twin = copy.deepcopy(model).cuda()
    for each, given in ((model, x), (twin, x.cuda())):
        y = each(given)[0]
        functional.scaled_dot_product_attention(y, y, y).square().sum().backward()
    for ours, theirs in zip(twin.parameters(), model.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad.cuda())
    with torch.autocast("cuda"):
        assert twin[0](x.cuda()).dtype == torch.float16


def test_the_device_has_a_generator_of_its_own():
    torch.manual_seed(3)
    on_device, on_host = torch.rand(4, device="cuda"), torch.rand(4)
    torch.manual_seed(3)
    assert torch.equal(torch.rand(4), on_host)
    assert torch.equal(torch.rand(4, device="cuda"), on_device)


def test_streams_events_and_memory():
    stream, (start, end) = torch.cuda.Stream(), (torch.cuda.Event(True) for _ in range(2))
    before = torch.cuda.memory_allocated()
    with torch.cuda.stream(stream):
        start.record()
        x = torch.ones(1000, pin_memory=True).to("cuda", non_blocking=True)
        assert torch.cuda.current_stream() == stream != torch.cuda.default_stream()
    torch.cuda.current_stream().wait_event(stream.record_event(end))
    torch.cuda.synchronize()
    assert start.elapsed_time(end) > 0 and torch.cuda.memory_allocated() == before + x.nbytes


def test_a_saved_tensor_comes_back_to_the_device():
    x, file = torch.arange(5, device="cuda"), io.BytesIO()
    torch.save(x, file)
    for twin in (torch.load(io.BytesIO(file.getvalue())), copy.deepcopy(x)):
        assert torch.equal(twin, x) and twin.data_ptr() != x.data_ptr()
