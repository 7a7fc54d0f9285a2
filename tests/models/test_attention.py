import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from covnet.models import attention
from covnet.models.attention import attention_by_products, fastest_attention


@pytest.fixture
def inputs():
    """Queries, keys and values. The keys share a large offset, as those of DINOv2 do."""
    query, key, value = torch.randn(3, 2, 3, 40, 16, generator=torch.Generator().manual_seed(0))
    return [tensor.bfloat16() for tensor in (query, key + 30, value)]


def test_products_in_bfloat16_give_torchs_attention(inputs):
    exact = scaled_dot_product_attention(*(tensor.double() for tensor in inputs))
    torch.testing.assert_close(attention_by_products(*inputs).double(), exact, atol=0.03, rtol=0)


def test_only_plain_attention_without_gradients_in_bfloat16_is_replaced(inputs, monkeypatch):
    monkeypatch.setattr(attention, "has_flag", lambda flag: False)
    monkeypatch.setattr(attention, "attention_by_products", lambda *tensors: None)

    def is_replaced(*, grad=False, autocast=True, **options):
        with torch.set_grad_enabled(grad), torch.autocast("cpu", enabled=autocast):
            with fastest_attention(torch.device("cpu")):
                output = scaled_dot_product_attention(*inputs, **options)
            return output is None

    assert is_replaced(attn_mask=None, dropout_p=0.0, is_causal=False)
    for change in ({"grad": True}, {"autocast": False}, {"is_causal": True}, {"scale": 0.5}):
        assert not is_replaced(**change)
    assert not is_replaced(attn_mask=torch.zeros(40, 40))
