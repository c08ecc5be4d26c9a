"""PQN written out plainly: one transition and one text at a time, with nothing remembered.

It shares with the trainer only the spec and the way that seeds are made. It knows DotProduct
scoring, feedback from gold passages, the positions None and Absolute, and no dropout. It plays the streams
of all ranks itself.
"""

import copy
import math
from itertools import product

import numpy as np
import torch
from transformers import AutoModel, AutoTokenizer


class PlainPQN:
    def __init__(self, spec, questions):
        """Each question is its text, its passages and the set of its gold ones."""
        self.spec, self.questions, training = spec, questions, spec.training
        self.tokenizer = AutoTokenizer.from_pretrained(spec.model.name)
        self.online = torch.nn.ModuleDict(
            {k: AutoModel.from_pretrained(spec.model.name) for k in ("state", "action")}
        )
        self.target = copy.deepcopy(self.online).requires_grad_(False)
        self.optimizer = torch.optim.AdamW(
            self.online.parameters(),
            lr=training.learning_rate,
            betas=(training.adam_beta1, training.adam_beta2),
            eps=training.adam_epsilon,
            weight_decay=training.weight_decay,
        )
        self.scheduler = torch.optim.lr_scheduler.LambdaLR(self.optimizer, self._shape)
        self.alpha, self.collected = spec.algorithm.alpha, 0
        self.episodes = dict.fromkeys(
            product(range(spec.workers.world_size), range(spec.algorithm.streams)), (0, [])
        )

    def _shape(self, k):
        training = self.spec.training
        if k < training.warmup_steps:
            return k / training.warmup_steps
        angle = math.pi / 2 * (k - training.warmup_steps) / (training.max_steps - training.warmup_steps)
        return training.final_ratio + (1 - training.final_ratio) * math.cos(angle)

    def _embed(self, model, ids):
        with torch.autocast("cpu", enabled=self.spec.dtype == "bfloat16"):
            return model(torch.tensor([ids])).last_hidden_state[0].float().mean(0) / 10

    def heads(self, models, question, chosen, actions):
        (text, passages, _), settings, tokenizer = question, self.spec.retrieval, self.tokenizer
        ids, rows = [tokenizer.cls_token_id], []
        for piece in [
            text,
            *(passages[i] for i in (sorted(chosen) if settings.order == "Document" else chosen)),
        ]:
            ids += tokenizer.encode(piece, add_special_tokens=False)[: settings.max_piece_tokens]
            ids.append(tokenizer.sep_token_id)
        state = self._embed(models["state"], ids).view(2, -1)
        for action in actions:
            ids = tokenizer.encode(passages[action], truncation=True, max_length=settings.max_passage_tokens)
            vector = self._embed(models["action"], ids).view(2, -1)
            if settings.positions.scheme == "Absolute":
                half = vector.shape[1]
                turns = torch.exp(1j * action / 10000 ** (torch.arange(0, half, 2) / half))
                vector = torch.view_as_real(torch.view_as_complex(vector.view(2, -1, 2)) * turns).view(2, -1)
            rows.append((state * vector).sum(1))
        return torch.stack(rows)

    @torch.no_grad()
    def _transition(self, stream, is_random):
        spec, (episode, chosen), top_k = self.spec, self.episodes[stream], self.spec.algorithm.top_k
        seed, key = spec.training.seed, (*stream, episode)
        question = self.questions[np.random.default_rng((seed, 0, *key)).integers(len(self.questions))]
        draw, gold = np.random.default_rng((seed, 2, *key, len(chosen))), question[2]
        free = [index for index in range(len(question[1])) if index not in chosen]
        if is_random:
            pick = int(draw.choice(free))
        else:
            q = self.heads(self.online, question, chosen, free).sum(1).double().numpy()
            best = np.argsort(-q)[:top_k]
            pick = free[best[np.argmax(q[best] / self.alpha + draw.gumbel(size=len(best)))]]
        after, reward, value = [*chosen, pick], 0.0, None
        if gold <= set(after) and not gold <= set(chosen):
            reward = (
                0.5 + 0.5 * len(gold) / (len(after) + 1e-5) if spec.feedback.penalize_extra_picks else 1.0
            )
        free.remove(pick)
        if len(after) == spec.retrieval.picks or not free or (reward and spec.feedback.stop_when_paid):
            self.episodes[stream] = (episode + 1, [])
        else:
            self.episodes[stream] = (episode, after)
            columns = self.heads(self.target, question, after, free).double().numpy().T
            value = sum(self.alpha * np.logaddexp.reduce(np.sort(c)[-top_k:] / self.alpha) for c in columns)
        return question, chosen, pick, reward, value

    def step(self):
        """Returns the mean loss."""
        training, algorithm, total = self.spec.training, self.spec.algorithm, 0.0
        is_random = self.collected < algorithm.random_transitions
        for stream in [*self.episodes] * training.gradient_accumulation_steps:
            share, later = training.per_device_batch_size // algorithm.streams, None
            for question, chosen, pick, reward, value in [
                self._transition(stream, is_random) for _ in range(share)
            ][::-1]:
                if value is None:
                    later = reward
                elif later is None:
                    later = reward + algorithm.discount * value
                else:
                    later = reward + algorithm.discount * (
                        (1 - algorithm.lambda_) * value + algorithm.lambda_ * later
                    )
                q1, q2 = self.heads(self.online, question, chosen, [pick])[0]
                loss = ((2 * q1 - later) ** 2 / 2 + (2 * q2 - later) ** 2 / 2) / self.spec.step_size
                loss.backward()
                total += loss.item()
        self.collected += self.spec.step_size
        torch.nn.utils.clip_grad_norm_(self.online.parameters(), training.max_grad_norm)
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.scheduler.step()
        self.alpha = algorithm.alpha * self.scheduler.get_last_lr()[0] / training.learning_rate
        for slow, fast in zip(self.target.parameters(), self.online.parameters(), strict=True):
            slow.copy_((1 - algorithm.tau) * slow + algorithm.tau * fast.detach())
        return total
