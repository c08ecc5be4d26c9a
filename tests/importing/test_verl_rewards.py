"""An imported run reads verl's Parquet files, and grades them by their data_source."""

import pytest
import yaml

from grpo_trainer.rewards.verl import by_data_source
from support.local import grpo, metrics_of

GSM8K, MATH, DAPO = "openai/gsm8k", "DigitalLearningGmbH/MATH-lighteval", "math_dapo"


@pytest.mark.parametrize(
    ("source", "reply", "gold", "reward"),
    [
        (GSM8K, "Six sevens.\n#### 42", "42", 1),
        (GSM8K, "#### 7\nNo:\n#### 1,042 pens", "1042", 1),
        (GSM8K, "#### -3", -3, 1),
        (GSM8K, "It is 42.\n#### 41", "42", 0),
        (GSM8K, "The answer is \\boxed{42}.", "42", 0),
        (GSM8K, "#### 42" + " and so on" * 40, "42", 0),
        (MATH, "First \\boxed{1}. Then \\boxed{\\dfrac12}.", "\\frac{1}{2}", 1),
        (MATH, "\\boxed{0.5}", "\\frac{1}{2}", 1),
        (MATH, "The answer is 3.", "3", 0),
        (MATH, "\\boxed{3", "3", 0),
        (DAPO, "So we get it.\nAnswer: $34$", "34", 1),
        (DAPO, "Answer: \\boxed{34}", "34", 1),
        (DAPO, "Answer: 34\nAnswer: 35", "34", -1),
        ("aime2025", "\\boxed{34}", "34", -1),
        ("numina_olympiads", "The answer is 12.", "12", 1),
    ],
)
def test_each_data_source_has_its_own_place_for_the_answer_and_its_own_pay(source, reply, gold, reward):
    assert by_data_source(source, reply, gold) == reward


@pytest.mark.parametrize(("source", "gold"), [("taco", "{}"), ("mathqa", "1"), (None, "1"), (GSM8K, None)])
def test_a_row_with_no_rule_or_no_gold_is_an_error_and_not_a_zero(source, gold):
    with pytest.raises(ValueError, match=r"data_source|ground_truth"):
        by_data_source(source, "#### 1", gold)


@pytest.mark.slow
def test_an_imported_script_trains_on_verls_parquet_files(tmp_path):
    import pyarrow as pa
    import pyarrow.parquet as pq

    from episodes.players import batches_of
    from support.in_process import train_manifest
    from support.local import distance, weights_of
    from support.tiny_model import write_tiny_model

    # With a token for each whole answer, a random model is sometimes right.
    replies = {GSM8K: "#### 42", DAPO: "Answer: 7"}
    phrases = [" " * blanks + reply for blanks in range(40) for reply in replies.values()]
    model = write_tiny_model(tmp_path / "model", phrases)
    for name, source in (("school", GSM8K), ("contest", DAPO)):
        rows = [
            {
                "data_source": source,
                "prompt": [{"role": "user", "content": f"Riddle {number}?"}],
                "reward_model": {"style": "rule", "ground_truth": replies[source].split()[-1]},
                "extra_info": {"index": number},
            }
            for number in range(4)
        ]
        pq.write_table(pa.Table.from_pylist(rows), tmp_path / f"{name}.parquet")
    (tmp_path / "run.sh").write_text(
        'python3 -m verl.trainer.main_ppo data.train_files="[$DIR/school.parquet,$DIR/contest.parquet]" '
        "actor_rollout_ref.model.path=$DIR/model algorithm.adv_estimator=grpo data.train_batch_size=4 "
        "actor_rollout_ref.actor.ppo_mini_batch_size=2 actor_rollout_ref.actor.optim.lr=1e-3 "
        "actor_rollout_ref.rollout.n=8 data.max_response_length=1 trainer.total_training_steps=1"
    )
    done = grpo("import", tmp_path / "run.sh", "--gpus", 0, "--set", f"DIR={tmp_path}")
    assert done.returncode == 0, done.stderr

    weights = train_manifest(tmp_path / "run", yaml.safe_load(done.stdout))

    (batch,) = batches_of(tmp_path / "run").values()
    paid = {(each.trajectories[0].steps[0].reply.strip(), each.reward) for each in batch}
    assert (len(batch), metrics_of(tmp_path / "run")[-1]["step"]) == (32, 2)
    assert {reply for reply, reward in paid if reward == 1} == set(replies.values())
    assert {("#### 42", -1), ("Answer: 7", 0)} <= paid
    assert distance(weights, weights_of(model)) > 0
