"""Runs of Hugging Face's Trainer. The text is Python's own reference manual, which every Python has."""

from functools import cache, partial
from pydoc_data.topics import topics

import peft
import torch
import transformers
from safetensors.torch import load_file, save_file

from benchmarks.health.faults import Injector
from benchmarks.health.plans import PRETRAINED

_CHECKPOINTS = {"lora": "distilbert/distilgpt2", "finetune": "sentence-transformers/all-MiniLM-L6-v2"}
_TOPICS = sorted(topics, key=lambda name: -len(topics[name]))[:4]
_LENGTH = 16
_SIZES = {"vocab_size": 256, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}


def _make_model(plan):
    sizes = _SIZES | {"num_attention_heads": 2, "use_cache": False}
    match plan.family:
        case "llama":
            return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes))
        case "phi":
            return transformers.PhiForCausalLM(transformers.PhiConfig(**sizes))
        case "mixtral":
            experts = {"num_local_experts": 4, "output_router_logits": True, "router_aux_loss_coef": 0.02}
            return transformers.MixtralForCausalLM(
                transformers.MixtralConfig(**sizes, **experts, num_key_value_heads=2)
            )
        case "finetune":
            return transformers.AutoModelForSequenceClassification.from_pretrained(
                _CHECKPOINTS["finetune"], num_labels=len(_TOPICS)
            )
    base = transformers.AutoModelForCausalLM.from_pretrained(_CHECKPOINTS["lora"])
    return peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", r=8, fan_in_fan_out=True))


@cache
def _examples(family):
    examples = []
    tokenizer = transformers.AutoTokenizer.from_pretrained(_CHECKPOINTS[family]) if family in PRETRAINED else None
    for label, topic in enumerate(_TOPICS):
        text = " ".join(topics[topic].split())
        tokens = tokenizer(text)["input_ids"] if tokenizer else list(text.encode())
        for row in torch.tensor(tokens[: len(tokens) // _LENGTH * _LENGTH]).view(-1, _LENGTH):
            examples.append({"input_ids": row, "labels": label if family == "finetune" else row})
    return examples


class _Hooks(transformers.TrainerCallback):
    def __init__(self, injector, folder):
        self.injector, self.folder = injector, folder

    def on_step_begin(self, args, state, control, optimizer, **_):
        self.injector.before_step(state.global_step, optimizer)

    def on_save(self, args, state, control, model, **_):
        """Rewrite the weights as other set-ups save them."""
        plan, path = self.injector.plan, self.folder / f"checkpoint-{state.global_step}/model.safetensors"
        is_fused = plan.family == "mixtral" and plan.fused
        if not (is_fused or plan.saves_bfloat16 or plan.fault == "weights_saved_empty"):
            return
        weights = model.state_dict() if is_fused else load_file(path)
        weights = {
            name: (value.bfloat16() if plan.saves_bfloat16 else value).clone() for name, value in weights.items()
        }
        if plan.fault == "weights_saved_empty":  # as FSDP does when the root module is not gathered
            weights |= {name: torch.zeros(0) for name in weights if ".layers." not in name}
        save_file(weights, path, {"format": "pt"})


def train(plan, folder):
    """Returns the loss of each step."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model = _make_model(plan).to(torch.bfloat16 if plan.fault == "bfloat16_norms_stuck" else torch.float32)
    injector = Injector(plan, model, partial(_make_model, plan))
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=plan.steps,
        save_steps=plan.every,
        logging_steps=1,
        logging_nan_inf_filter=False,
        per_device_train_batch_size={"lora": 2, "finetune": 4}.get(plan.family, 8),
        save_only_model=plan.family == "finetune",
        seed=plan.seed,
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
        remove_unused_columns=False,
    )
    trainer = transformers.Trainer(
        model,
        arguments,
        train_dataset=_examples(plan.family),
        optimizers=injector.optimizer(),
        callbacks=[_Hooks(injector, folder)],
    )
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
