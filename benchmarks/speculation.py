"""What prompt lookup gains where the reply copies the prompt, and what it costs where it does not."""

from functools import partial

from msgspec.structs import replace

from benchmarks.bare_engine import BareEngine
from benchmarks.ratios import report_ratio
from benchmarks.soak_server import DEFAULT_MODEL
from ullage.config.settings import Settings, Speculation
from ullage.messages.requests import Chat
from ullage.serving.admission.chat_template import ChatRenderer
from ullage.serving.model_files import read_model

_ROUND_COUNT = 5
_FUNCTION = """def summarise(rows, limit):
    totals = {}
    for row in rows:
        name = row["name"].strip().lower()
        if not name:
            continue
        totals[name] = totals.get(name, 0) + row["amount"]
    ranked = sorted(totals.items(), key=lambda item: item[1], reverse=True)
    lines = []
    for name, amount in ranked[:limit]:
        lines.append(f"{name}: {amount:.2f}")
    return "\\n".join(lines)
"""
_EDIT = f"Rename the function to report, and repeat the whole code.\n\n```python\n{_FUNCTION}```"
_TOPICS = ["tides", "vaccines", "glaciers", "inflation", "bridges", "bees", "comets", "printing"]
# Messages, tokens in each reply, temperature.
_CASES = {
    "copy and edit": ([_EDIT], 112, 0.0),
    "prose, greedy": (["Explain how tides work."], 112, 0.0),
    "prose, sampled": (["Write a story about a lighthouse."], 112, 0.8),
    "prose, 8 streams": ([f"Write an essay about {topic}." for topic in _TOPICS], 64, 0.8),
}


def main() -> None:
    plain = Settings(model=DEFAULT_MODEL, max_model_len=512)
    speculative = replace(plain, speculative_config=Speculation())
    tokenizer, engine = read_model(plain, 0).tokenizer, BareEngine(plain)
    outputs: dict[str, list[list[int]]] = {}

    def decode_rate(name: str, settings: Settings) -> float:
        texts, token_count, temperature = _CASES[name]
        renderer = ChatRenderer(tokenizer)
        chats = [renderer.render(Chat(messages=[{"role": "user", "content": text}])) for text in texts]
        prompts = [tokenizer.encode(chat, add_special_tokens=False) for chat in chats]
        engine.reset(settings)
        timelines = engine.run(prompts, token_count, len(prompts), temperature)
        tokens = [timeline.tokens for timeline in timelines]
        if outputs.setdefault(name, tokens) != tokens:
            raise SystemExit(f"Speculation changed the output of '{name}'.")
        seconds = max(timeline.times[-1] for timeline in timelines) - timelines[0].times[0]
        return len(prompts) * (token_count - 1) / seconds

    for name in _CASES:
        rates = [partial(decode_rate, name, settings) for settings in (speculative, plain)]
        report_ratio(f"{name}, with / without, tokens/s", rates[0], rates[1], _ROUND_COUNT)


if __name__ == "__main__":
    main()
