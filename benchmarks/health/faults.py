"""Puts a plan's fault into a model while it trains."""

import copy

import torch

from benchmarks.health.plans import BLOCKS


class Injector:
    def __init__(self, plan, model, make_model):
        self.plan, self.model, self.make_model = plan, model, make_model
        prefix, matrix = BLOCKS[plan.family]
        self.block = [parameter for name, parameter in model.named_parameters() if name.startswith(prefix)]
        self.matrix = model.get_parameter(prefix + matrix)
        self.old_weights = None
        self._set_trainable(not plan.has_frozen_layer)

    def optimizer(self):
        plan = self.plan
        block = {id(parameter) for parameter in self.block}
        chosen = [p for p in self.model.parameters() if p.requires_grad or id(p) in block]
        if plan.fault == "left_out_of_optimizer":
            chosen = [parameter for parameter in chosen if id(parameter) not in block]
        if plan.sgd:
            optimizer = torch.optim.SGD(chosen, plan.rate, momentum=0.9, weight_decay=plan.weight_decay)
        else:
            optimizer = torch.optim.AdamW(chosen, plan.rate, weight_decay=plan.weight_decay, fused=True)
        return optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, plan.rate_factor)

    @torch.no_grad()
    def before_step(self, step, optimizer):
        plan = self.plan
        if (plan.fault, step) in (("starts_again", 0), ("loads_an_old_save", 2 * plan.every)):
            self.old_weights = copy.deepcopy((self.model.state_dict(), optimizer.state_dict()))
        if plan.fault == "one_tensor_grows" and step >= plan.fault_step:
            self.matrix.mul_(1.6 ** (1 / plan.every))  # as weight decay with the wrong sign does
        if step == plan.fault_step:
            self._inject(optimizer)

    def _set_trainable(self, trainable):
        if self.plan.family != "lora":
            for parameter in self.block:
                parameter.requires_grad = trainable

    def _inject(self, optimizer):
        values = self.matrix.view(-1)
        typical = int(values.abs().argsort()[len(values) * 3 // 4])
        modules = dict(self.model.named_modules())
        match self.plan.fault:
            case "layer_freezes":
                self._set_trainable(False)
            case "frozen_layer_moves":
                self._set_trainable(True)
            case "layer_only_decays":
                for parameter in self.block:
                    parameter.register_hook(torch.zeros_like)
            case "lora_b_stays_zero":
                for module in modules.values():
                    if hasattr(module, "lora_B"):
                        module.scaling["default"] = 0.0
            case "experts_die" | "fused_experts_die":
                for name, module in modules.items():
                    if name.endswith(".gate"):
                        module.register_forward_hook(lambda _module, _inputs, out: (*out[:-1], out[-1] % 2))
            case "top_exponent_bit_flips":
                values.view(torch.int32)[typical] ^= 1 << 30
            case "one_value_times_256":
                values[typical] *= 256
            case "three_rows_times_20":
                self.model.get_input_embeddings().weight[5:8] *= 20
            case "negative_variance":
                modules["net.middle_norm"].running_var[3] = -0.01
                modules["net.middle_norm"].momentum = 0.0
            case "starts_again" | "loads_an_old_save":
                weights, state = self.old_weights
                self.model.load_state_dict(weights)
                optimizer.load_state_dict(state)
            case "starts_from_other_weights":
                self.model.load_state_dict(self.make_model().state_dict())
                optimizer.state.clear()
            case "optimizer_state_lost":
                optimizer.state.clear()
