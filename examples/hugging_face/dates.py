"""Teaches T5 to write dates as ISO 8601 does, and judges it by the text that it generates. From this folder:

python -m hydraspeed train --config-dir conf experiment=dates output_dir=writer
"""

from difflib import SequenceMatcher
from statistics import mean

from torch.nn.functional import cross_entropy
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

from hydraspeed.hf import read_records


class Dates:
    def __init__(self, model, path):
        self.name, self.path, self.tokenizer = model, path, AutoTokenizer.from_pretrained(model)

    def build_model(self):
        return AutoModelForSeq2SeqLM.from_pretrained(self.name).train()

    def build_dataset(self, split):
        is_held_out = {"train": False, "val": True}[split]
        return [row for number, row in enumerate(read_records(self.path)) if (number % 8 == 0) == is_held_out]

    def collate(self, rows):
        sources, targets = [row["source"] for row in rows], [row["target"] for row in rows]
        inputs = self.tokenizer(
            sources, text_target=targets, padding=True, truncation=True, return_tensors="pt"
        )
        labels = inputs.pop("labels")
        return inputs, labels.masked_fill(labels == self.tokenizer.pad_token_id, -100), targets

    def counts(self, batch):
        return {"token": (batch[1] != -100).sum()}

    def losses(self, model, batch):
        inputs, labels, _ = batch
        logits = model(**inputs, labels=labels).logits
        return {"token": cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum")}

    def predict(self, model, batch):
        inputs, _, targets = batch
        texts = self.tokenizer.batch_decode(
            model.generate(**inputs, max_new_tokens=16), skip_special_tokens=True
        )
        return list(zip(texts, targets, strict=True))

    def compute_metrics(self, predictions):
        return {
            "exact_match": mean(text == target for text, target in predictions),
            "similarity": mean(SequenceMatcher(None, text, target).ratio() for text, target in predictions),
        }
