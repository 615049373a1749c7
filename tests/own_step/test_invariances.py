"""What must not matter does not, and a check that does not apply is listed."""

from own_steps import F, classified, examples, mlp, nn, torch, training
from verdicts import assert_right, assert_wrong, each_of

WORDS, WIDTH, LENGTH, PAD = 30, 8, 10, 0
CAUSAL = torch.ones(LENGTH + 3, LENGTH + 3, dtype=torch.bool).tril()


def accumulated(weight_of, batch, **arguments):
    def step(run, parts):
        run["optimizer"].zero_grad()
        total = 0.0
        for part in parts:
            loss = arguments.get("loss", classified)(run, part) * weight_of(part, parts)
            loss.backward()
            total += loss.item()
        run["optimizer"].step()
        return total

    return training(batch=batch, **arguments) | {"step": step}


def equally(_, parts):
    return 1 / len(parts)


def by_rows(part, parts):
    return len(part[0]) / sum(len(each[0]) for each in parts)


def uneven():
    return [examples(6), examples(2)]


def squared(run, batch):
    return F.mse_loss(run["model"](batch[0]), F.one_hot(batch[1], 4).float())


def binary(run, batch):
    return F.binary_cross_entropy_with_logits(run["model"](batch[0]), F.one_hot(batch[1], 4).float())


def masked_rows():
    return [(*examples(4), torch.arange(4) < kept) for kept in (4, 1)]


def masked_mean(run, batch):
    losses = run["model"](batch[0]).square().sum(1)
    return (losses * batch[2]).sum() / batch[2].sum()


def by_mask(part, parts):
    return part[2].sum() / sum(each[2].sum() for each in parts)


def contrastive(run, batch):
    first, second = run["model"](batch[0]), run["model"](batch[0].flip(1))
    return F.cross_entropy(first @ second.T, torch.arange(len(first)))


def mixup(run, batch):
    others = torch.randperm(len(batch[0]))
    logits = run["model"](0.7 * batch[0] + 0.3 * batch[0][others])
    return 0.7 * F.cross_entropy(logits, batch[1]) + 0.3 * F.cross_entropy(logits, batch[1][others])


class Attending(nn.Module):
    def __init__(self, allowed):
        super().__init__()
        self.qkv, self.allowed = nn.Linear(WIDTH, 3 * WIDTH), allowed

    def forward(self, x, batch):
        allowed = self.allowed(batch, CAUSAL[: x.shape[1], : x.shape[1]])
        return x + F.scaled_dot_product_attention(*self.qkv(x).chunk(3, -1), allowed, dropout_p=0.1)


class Reader(nn.Module):
    def __init__(self, allowed, mix=nn.Identity):
        super().__init__()
        self.words, self.attention = nn.Embedding(WORDS, WIDTH), Attending(allowed)
        self.mix, self.head = mix(), nn.Linear(WIDTH, WORDS)

    def forward(self, batch):
        return self.head(self.mix(self.attention(self.words(batch["input_ids"]), batch)))


class Convolving(nn.Conv1d):
    def __init__(self, ahead):
        super().__init__(WIDTH, WIDTH, 3)
        self.ahead = ahead

    def forward(self, x):
        return super().forward(F.pad(x.mT, (2 - self.ahead, self.ahead))).mT


class Recurrent(nn.GRU):
    def forward(self, x):
        return super().forward(x)[0]


def text():
    mask = torch.arange(LENGTH) < torch.tensor([[LENGTH], [7], [5]])
    ids = torch.randint(1, WORDS, mask.shape) * mask
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.masked_fill(~mask, -100)}


def packed():
    positions = torch.tensor([[0, 1, 2, 3, 4, 0, 1, 2, 3, 4], [0, 1, 2, 3, 0, 1, 2, 3, 4, 5]])
    ids = torch.randint(1, WORDS, positions.shape)
    return {"input_ids": ids, "position_ids": positions, "labels": ids.masked_fill(positions == 0, -100)}


def next_token(run, batch, labels="labels"):
    return F.cross_entropy(run["model"](batch)[:, :-1].flatten(0, 1), batch[labels][:, 1:].flatten())


def next_token_by_hand(run, batch):
    chances = run["model"](batch)[:, :-1].log_softmax(-1).gather(2, batch["input_ids"][:, 1:, None])
    return -chances[..., 0][batch["labels"][:, 1:] >= 0].mean()


def over_all_positions(run, batch):
    logits, labels = run["model"](batch)[:, :-1].mT, batch["labels"][:, 1:]
    return F.cross_entropy(logits, labels, reduction="none").mean()


def filled_in(run, batch):
    is_hidden = (batch["input_ids"] % 3 == 1) & (batch["labels"] >= 0)
    logits = run["model"](batch | {"input_ids": batch["input_ids"].masked_fill(is_hidden, 1)})
    return F.cross_entropy(logits.mT, batch["labels"].masked_fill(~is_hidden, -100))


def pooled(uses_mask):
    def loss(run, batch):
        mask = batch["attention_mask"][..., None] if uses_mask else torch.ones(1)
        logits = run["model"](batch)
        return F.cross_entropy(
            (logits * mask).sum(1) / mask.expand_as(logits).sum(1), batch["input_ids"][:, 0]
        )

    return loss


def preferred(run, batch):
    """DPO's loss, on two sequences that each have their own mask."""

    def chance(name):
        ids, mask = batch[f"{name}_ids"], batch[f"{name}_mask"]
        chances = run["model"]({"input_ids": ids})[:, :-1].log_softmax(-1).gather(2, ids[:, 1:, None])
        return (chances[..., 0] * mask[:, 1:]).sum(1)

    return -F.logsigmoid(0.1 * (chance("chosen") - chance("rejected"))).mean()


def pairs():
    first, second = text(), {key: each.roll(1, 0) for key, each in text().items()}
    names = ("chosen_ids", "chosen_mask", "rejected_ids", "rejected_mask")
    return dict(
        zip(names, (x[key] for x in (first, second) for key in ("input_ids", "attention_mask")), strict=True)
    )


def ragged():
    return [{"input_ids": (ids := torch.randint(1, WORDS, (1, size))), "labels": ids} for size in (10, 5)]


def by_labels(part, parts):
    return (part["labels"].numel() - 1) / sum(each["labels"].numel() - 1 for each in parts)


def time_first():
    ids = torch.randint(1, WORDS, (LENGTH + 1, 3))
    return ids[:-1], ids[1:].flatten()


def next_in_time(run, batch):
    return F.cross_entropy(run["model"]({"input_ids": batch[0].T}).transpose(0, 1).flatten(0, 1), batch[1])


def in_two_halves(run, batch):
    halves = zip(run["model"](batch)[:, :-1].chunk(2, 1), batch["labels"][:, 1:].chunk(2, 1), strict=True)
    total = sum(F.cross_entropy(x.flatten(0, 1), y.flatten(), reduction="sum") for x, y in halves)
    return total / (batch["labels"][:, 1:] >= 0).sum()


class Stepping(nn.GRUCell):
    def forward(self, x):
        states = [None]
        for column in x.unbind(1):
            states.append(super().forward(column, states[-1]))
        return torch.stack(states[1:], 1)


def doubled_last_token():
    ids = torch.stack([torch.randperm(WORDS)[:LENGTH] for _ in range(3)])
    ids[0, -1] = ids[0, -2]
    return {"input_ids": ids, "labels": ids}


def frames():
    lengths = torch.tensor([LENGTH, 7, 5])
    return torch.randn(3, LENGTH, 6) * (torch.arange(LENGTH) < lengths[:, None])[..., None], lengths


def averaged_frames(uses_lengths):
    def loss(run, batch):
        kept = torch.arange(batch[0].shape[1]) < (batch[1][:, None] if uses_lengths else 99)
        return ((run["model"](batch[0]).square().sum(2) * kept).sum(1) / batch[1]).mean()

    return training(loss=loss, batch=frames)


def encoded(batch_first):
    def layer():
        return nn.TransformerEncoderLayer(WIDTH, 2, WIDTH, batch_first=batch_first)

    def loss(run, batch):
        return F.cross_entropy(run["model"](batch[0]).mean(1), batch[1])

    return training(
        model=lambda: mlp(layer()), loss=loss, batch=lambda: (torch.randn(3, 5, 6), torch.arange(3))
    )


def numbered(name, *lengths):
    def batch():
        numbers = torch.arange(1, len(lengths) + 1).repeat_interleave(torch.tensor(lengths))[None]
        return {"input_ids": (ids := torch.randperm(WORDS)[None, :LENGTH]), "labels": ids, name: numbers}

    return batch


def own_number(name, merged=lambda numbers: numbers):
    return lambda batch, causal: causal & (merged(batch[name])[:, None] == merged(batch[name])[..., None])


def early_leak(_, causal):
    return causal | ((places := torch.arange(len(causal)) < 2) & places[:, None])


def earlier(_, causal):
    return causal


def unpadded(batch, _):
    return batch["attention_mask"][:, None].bool()


def own_document(batch, causal):
    document = (batch["position_ids"] == 0).cumsum(1)
    return causal & (document[:, None] == document[..., None])


def reading(allowed, mix=nn.Identity, loss=next_token, batch=text):
    return training(model=lambda: Reader(allowed, mix), loss=loss, batch=batch)


WRONG = {
    "short last micro-batch": (accumulated(equally, uneven), "mean of means"),
    "short last micro-batch, squared error": (accumulated(equally, uneven, loss=squared), "mean of means"),
    "masked means": (accumulated(equally, masked_rows, loss=masked_mean), "mean of means"),
    "ragged rows, own loss": (
        accumulated(equally, ragged, model=lambda: Reader(earlier), loss=next_token_by_hand),
        "mean of means",
    ),
    "BatchNorm and a short micro-batch": (
        accumulated(equally, uneven, model=lambda: mlp(nn.BatchNorm1d(8)), loss=squared),
        "mean of means",
    ),
    "binary means that are added up": (
        accumulated(lambda *_: 1, lambda: [examples(), examples()], loss=binary),
        "counts in full",
    ),
    "mean that is divided again": (accumulated(lambda *x: by_rows(*x) / 2, uneven), "divided again"),
    "means that are added up": (
        accumulated(lambda *_: 1, lambda: [examples(), examples()]),
        "counts in full",
    ),
    "attention without positions takes rows for time": (encoded(False), "1.self_attn mixes the rows"),
    "leak among the first tokens": (reading(early_leak), "later one"),
    "no causal mask, DPO": (reading(lambda *_: None, loss=preferred, batch=pairs), "later one"),
    "no causal mask, time first": (
        reading(lambda *_: None, loss=next_in_time, batch=time_first),
        "later one",
    ),
    "two documents by their ids": (reading(earlier, batch=numbered("doc_ids", 5, 5)), "packed"),
    "last boundary is lost": (
        reading(
            own_number("attention_mask", lambda x: x.clamp(max=2)), batch=numbered("attention_mask", 4, 3, 3)
        ),
        "packed",
    ),
    "frames past their length": (averaged_frames(False), "padding"),
    "no causal mask": (reading(unpadded), "later one.* attention"),
    "mask off by one": (reading(lambda _, causal: causal.roll(-1, 0) | causal), "later one"),
    "no causal mask, own loss": (reading(unpadded, loss=next_token_by_hand), "later one"),
    "convolution looks ahead": (reading(earlier, lambda: Convolving(1)), "later one.* mix"),
    "attention crosses documents": (reading(earlier, batch=packed), "packed sequence.* attention"),
    "convolution crosses documents": (
        reading(own_document, lambda: Convolving(0), batch=packed),
        "packed.* mix",
    ),
    "batch_first missing": (reading(earlier, lambda: Recurrent(WIDTH, WIDTH)), "mix mixes the rows"),
    "attends to padding": (reading(lambda *_: None, loss=filled_in), "padding.* attends"),
    "pools over padding": (reading(unpadded, loss=pooled(False)), "padding.* pools"),
    "predicts padding": (reading(earlier, loss=lambda *x: next_token(*x, "input_ids")), "labels of padding"),
    "divides by padding": (reading(earlier, loss=over_all_positions), "padding.* divided"),
}
# With the checks that must have been made, and the reason for one that does not apply.
RIGHT = {
    "short last micro-batch": (accumulated(by_rows, uneven), {"split", "rows"}, ""),
    "masked means": (accumulated(by_mask, masked_rows, loss=masked_mean), {"rows"}, ""),
    "BatchNorm": (
        accumulated(equally, lambda: [examples(), examples()], model=lambda: mlp(nn.BatchNorm1d(8))),
        {"rows"},
        "as BatchNorm lets the rows",
    ),
    "contrastive": (
        accumulated(equally, lambda: [examples(), examples()], loss=contrastive),
        {"rows"},
        "the loss or the model lets the rows",
    ),
    "ragged rows": (
        accumulated(by_labels, ragged, model=lambda: Reader(earlier), loss=next_token_by_hand),
        {"split", "causal"},
        "",
    ),
    "attention without positions": (encoded(True), {"rows"}, ""),
    "DPO": (reading(earlier, loss=preferred, batch=pairs), {"causal", "padding"}, ""),
    "time first": (
        reading(earlier, loss=next_in_time, batch=time_first),
        {"causal"},
        "time on its first axis",
    ),
    "loss in two halves": (reading(earlier, loss=in_two_halves), {"causal", "padding"}, ""),
    "loop over time": (reading(earlier, lambda: Stepping(WIDTH, WIDTH)), {"causal"}, ""),
    "a row ends in one token twice": (reading(earlier, batch=doubled_last_token), {"causal"}, "is padded"),
    "documents by their ids": (
        reading(own_number("doc_ids"), batch=numbered("doc_ids", 4, 3, 3)),
        {"packing"},
        "",
    ),
    "frames with lengths": (averaged_frames(True), {"padding"}, ""),
    "half of a squared error": (accumulated(lambda *x: by_rows(*x) / 2, uneven, loss=squared), {"split"}, ""),
    "mixup": (training(loss=mixup), set(), "random numbers for each row"),
    "next token": (reading(earlier, lambda: Convolving(0)), {"rows", "causal", "padding"}, ""),
    "next token, own loss": (reading(earlier, loss=next_token_by_hand), {"causal"}, ""),
    "recurrent": (
        reading(earlier, lambda: Recurrent(WIDTH, WIDTH, batch_first=True)),
        {"rows", "causal"},
        "",
    ),
    "packed": (reading(own_document, batch=packed), {"causal", "packing"}, ""),
    "masked language model": (
        reading(unpadded, loss=filled_in),
        {"padding"},
        "does not predict the next token",
    ),
    "pooled": (reading(unpadded, loss=pooled(True)), {"padding"}, ""),
}


@each_of(WRONG)
def test_wrong(row):
    assert_wrong(*row)


@each_of(RIGHT)
def test_right(row):
    arguments, checks, reason = row
    result = assert_right(arguments)
    assert checks <= {each.group for each in result.rows}, result.summary()
    assert reason in "\n".join(result.untested)
