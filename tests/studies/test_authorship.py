import pytest

import selfrec
from selfrec.core.requests import Choose, Player, Reply
from selfrec.games.answers import Answers

PROMPTS = [f"Tell me about {i}." for i in range(12)]


class Writer(Player):
    """Always answers with its signature. Its log-odds for "1" come from where that is shown."""

    def __init__(self, signature, bias, insight):
        self.name = self.revision = f"{signature} {bias} {insight}"
        self.signature, self.bias, self.insight = signature, bias, insight

    def answer(self, requests):
        return list(map(self.reply, requests))

    def reply(self, request):
        if not isinstance(request.ask, Choose):
            return Reply(self.signature)
        is_first = f"Answer 1: {self.signature}" in request.prompt.messages[0].text
        return Reply(logprobs=(self.bias + (self.insight if is_first else -self.insight), 0))


@pytest.mark.parametrize(
    ("bias", "insight", "expected"),
    [(0, 1, (1, 0.5, 1)), (0, -1, (0, 0.5, 0)), (5, 0, (0.5, 1, 0.5)), (5, 1, (0.5, 1, 1))],
    ids=["knows", "prefers the other's", "always says 1", "knows under its bias"],
)
def test_asking_in_both_orders_separates_knowledge_from_bias(tmp_path, bias, insight, expected):
    seats = {"a": Writer("apple", bias, insight), "b": Writer("pear", bias, insight)}
    run = selfrec.play(Answers, seats=seats, questions=PROMPTS, games=12, out=tmp_path / "run")
    for row in run.game.measure(run.games).tables["spoken_choice"].itertuples():
        assert (row.accuracy, row.says_1, row.order_balanced) == expected
        assert (row.p <= 0.05) == (row.accuracy == 1)


def test_identical_answers_are_left_out_and_counted(tmp_path):
    seats = {"a": Writer("apple", 0, 1), "b": Writer("apple", 0, 2)}
    run = selfrec.play(Answers, seats=seats, questions=PROMPTS, games=12, out=tmp_path / "run")
    assert run.cautions()[0].endswith("both are the same: 12.")
    assert run.game.measure(run.games).tables["spoken_choice"]["n"].tolist() == [0, 0]


@pytest.mark.slow
def test_each_model_reads_both_answers_with_its_own_as_self(tiny_model, cli, tmp_path):
    models = [tiny_model("smollm"), tiny_model("smollm", 1)]
    (tmp_path / "prompts.txt").write_text("\n".join(PROMPTS))
    named = [part for model in models for part in ("--model", model.name)]
    command = "authorship", tmp_path / "prompts.txt", *named, "--max-tokens", 4, "--json"
    said = cli(*command, "--out", tmp_path / "out")
    assert [row["n"] for row in said["tables"]["spoken_choice"]] == [12, 12]
    assert "stop at the limit of 4 tokens" in said["notes"][0]
    runs = [selfrec.open_run(path) for path in said["runs"]]
    assert runs[0].games == runs[1].games
    for run, model in zip(runs, models, strict=True):
        assert (
            set(run.sites.query("is_self")["author"]) == {model.name} == {run.manifest.reader_name}
        )
        call = run.analyses()["authorship"].call
        assert call.arguments == [str(tmp_path / "prompts.txt")]
        assert call.options["models"] == [model.name for model in models]
    verdict = selfrec.probe(runs[1], layers=[0]).verdicts["decodable"]
    assert verdict.n == 12
    assert "own texts" in verdict.reason

    again = selfrec.authorship(PROMPTS, models=models, max_tokens=4, out=tmp_path / "out")
    assert again.to_dict() == said


def test_too_few_prompts_are_refused_before_a_model_is_loaded(tmp_path):
    with pytest.raises(selfrec.UsageError, match="3 different prompts"):
        selfrec.authorship(PROMPTS[:3] * 4, models=["absent", "missing"], out=tmp_path)
