"""Sorts support tickets with an encoder, and is judged by macro-F1. From this folder:

python -m hydraspeed train --config-dir conf experiment=tickets output_dir=sorter
"""

from torch.nn.functional import cross_entropy
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from hydraspeed.hf import read_records


class Tickets:
    def __init__(self, model, path):
        self.name, self.tokenizer = model, AutoTokenizer.from_pretrained(model)
        self.rows = list(read_records(path))
        self.labels = sorted({row["label"] for row in self.rows})

    def build_model(self):
        labels = dict(enumerate(self.labels))
        return AutoModelForSequenceClassification.from_pretrained(self.name, id2label=labels).train()

    def build_dataset(self, split):
        is_held_out = {"train": False, "val": True}[split]
        return [row for number, row in enumerate(self.rows) if (number % 4 == 0) == is_held_out]

    def collate(self, rows):
        labels = [self.labels.index(row["label"]) for row in rows]
        inputs = self.tokenizer(
            [row["text"] for row in rows], padding=True, truncation=True, return_tensors="pt"
        )
        return inputs, inputs.input_ids.new_tensor(labels)

    def losses(self, model, batch):
        inputs, labels = batch
        return {"label": cross_entropy(model(**inputs).logits, labels, reduction="sum")}

    def predict(self, model, batch):
        inputs, labels = batch
        pairs = zip(model(**inputs).logits.argmax(dim=1), labels, strict=True)
        return [(self.labels[guess], self.labels[truth]) for guess, truth in pairs]

    def compute_metrics(self, predictions):
        named = [label for pair in predictions for label in pair]
        f1 = [2 * predictions.count((label, label)) / named.count(label) for label in sorted(set(named))]
        return {"f1": sum(f1) / len(f1)}
