"""A tiny BERT under the Hugging Face Trainer. Nothing is downloaded.

python examples/huggingface_trainer.py

With `transformers.Trainer` in place of `TraceMLTrainer`, `traceml run` records the same.
"""

import tempfile

import torch
from transformers import BertConfig, BertForSequenceClassification, TrainingArguments

import traceml
from traceml.integrations.huggingface import TraceMLTrainer

config = BertConfig(
    vocab_size=100,
    hidden_size=64,
    num_hidden_layers=2,
    num_attention_heads=2,
    intermediate_size=128,
)
texts = [{"input_ids": torch.randint(100, (32,)), "labels": i % 2} for i in range(640)]

with tempfile.TemporaryDirectory() as checkpoints:
    arguments = TrainingArguments(
        checkpoints,
        num_train_epochs=2,
        gradient_accumulation_steps=2,
        eval_strategy="epoch",
        save_strategy="epoch",
        dataloader_pin_memory=torch.cuda.is_available(),
        report_to="none",
    )
    model = BertForSequenceClassification(config)
    TraceMLTrainer(model, arguments, train_dataset=texts, eval_dataset=texts[:32]).train()

traceml.final_summary(print_text=True)
