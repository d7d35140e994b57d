import pytest
import torch
from torch_parts import Look, Restore, Seen, assert_same, network, standard, train

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch sees no CUDA GPU"),
]


def test_model_and_batches_move_and_reports_stay_on_the_gpu():
    seen = Seen()
    updater = train(standard(device="cuda"), None, "1 epoch", seen, Look()).updater
    assert seen.reports[-1]["main/loss"].value.is_cuda
    assert all(value.is_cuda for value in updater.parameters().values())
    assert_same(updater.model.cpu(), train(standard()).updater, 1e-4)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_a_resume_on_the_gpu_draws_the_same_dropout_masks(precision):
    def run(*plugins):
        updater = standard(network(noisy=True), device="cuda", precision=precision)
        return train(updater, None, "2 epochs", *plugins).updater

    seen = Seen()
    reference = run(seen)
    assert_same(run(Restore(seen.states[4])), reference, 1e-5)
