"""Small random models with a tokenizer of bytes, and conversations for them."""

import json

import torch
import transformers
from tokenizers.pre_tokenizers import ByteLevel

from hydraspeed.tasks.hf_lm import FineTuning

END = "<|endoftext|>"
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SHAPE = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1}
SHAPE |= {
    "intermediate_size": 24,
    "vocab_size": 259,
    "initializer_range": 0.2,
    "max_position_embeddings": 256,
}
SHAPE |= {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}


def turns(*texts):
    return [{"role": ("user", "assistant")[number % 2], "content": text} for number, text in enumerate(texts)]


CHATS = [
    turns("Hi", "Hello."),
    turns('Two, "quoted"; lines\nhere?', "NA"),
    turns("Hi", "Hi", "Again", "Ünï 🙂 and a longer answer than the others"),
    [{"role": "system", "content": "Be brief."}, *turns("Why?", "Because.")],
    turns("Count", "007"),
]


def tokenizer(template=CHATML):
    vocabulary = {token: number for number, token in enumerate([END, *sorted(ByteLevel.alphabet())])}
    made = transformers.GPT2Tokenizer(vocab=vocabulary, merges=[], pad_token=END)
    made.add_special_tokens({"additional_special_tokens": ["<|im_start|>", "<|im_end|>"]})
    made.chat_template = template
    return made


def save_model(folder, kind="llama", template=CHATML, seed=0, shard="1GB", **settings):
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(kind, **SHAPE | settings)
    transformers.AutoModelForCausalLM.from_config(config).bfloat16().save_pretrained(
        folder, max_shard_size=shard
    )
    tokenizer(template).save_pretrained(folder)
    return folder


def save_encoder(folder):
    shape = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 16}
    transformers.BertModel(transformers.BertConfig(vocab_size=300, **shape)).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder


def save_t5(folder):
    shape = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 2, "num_heads": 2}
    config = transformers.T5Config(vocab_size=259, decoder_start_token_id=0, **shape)
    transformers.T5ForConditionalGeneration(config).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder


def write_lines(path, records):
    path.write_text("".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records))
    return path


def write_chats(path, chats=CHATS):
    return write_lines(path, [{"messages": each} for each in chats])


def samples_of(model, path, **options):
    return [
        each.tolist()
        for each in FineTuning(str(model), str(path), val_fraction=0, **options).build_dataset("train")
    ]


def chatml_loss(model, chats=CHATS):
    """One conversation at a time, with labels that are built turn by turn."""
    encode, total, count = tokenizer().encode, 0, 0
    for chat in chats:
        inputs, labels = [], []
        for message in chat:
            head, body = encode(f"<|im_start|>{message['role']}\n"), encode(f"{message['content']}<|im_end|>")
            inputs += [*head, *body, *encode("\n")]
            labels += (
                [-100] * len(head) + (body if message["role"] == "assistant" else [-100] * len(body)) + [-100]
            )
        logits = model(torch.tensor([inputs]), use_cache=False).logits[0, :-1]
        total += torch.nn.functional.cross_entropy(logits, torch.tensor(labels[1:]), reduction="sum")
        count += sum(label >= 0 for label in labels)
    return total / count
