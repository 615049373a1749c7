"""The reference: distilgpt2 from transformers, fine-tuned by AdamW with warm-up and clipping."""

import torch
from transformers import GPT2Config, GPT2LMHeadModel

import conformance

NO_DROPOUT = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}


def build(size):
    if size.pretrained:
        return GPT2LMHeadModel.from_pretrained(size.pretrained, **NO_DROPOUT).train()
    torch.manual_seed(0)
    shape = {"n_layer": size.layers, "n_head": size.heads, "n_embd": size.width, "n_positions": size.context}
    return GPT2LMHeadModel(
        GPT2Config(vocab_size=size.vocabulary, bos_token_id=0, eos_token_id=0, **shape, **NO_DROPOUT)
    )


def record(folder, model, batches):
    groups = [
        {"params": [p for p in model.parameters() if p.ndim > 1], "weight_decay": 0.1},
        {"params": [p for p in model.parameters() if p.ndim == 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=4e-4, betas=(0.9, 0.95))
    warmup = torch.optim.lr_scheduler.LinearLR(optimizer, start_factor=0.25, total_iters=3)

    def train_step(tokens, labels):
        loss = model(tokens, labels=labels, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        warmup.step()
        return loss

    batches = [tuple(map(torch.from_numpy, batch)) for batch in batches]
    with conformance.record(folder, model, optimizer, settings={"clip_norm": 1.0}, activations=True) as run:
        run.float64(train_step, *batches[0])
        for batch in batches:
            run.step(loss=train_step(*batch), batch=batch)
