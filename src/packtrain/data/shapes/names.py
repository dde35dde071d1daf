"""The column names that mean something."""

CHATS = ("messages", "conversations", "conversation")
QUESTIONS = ("instruction", "prompt", "question", "problem", "query", "input")
# In order of precedence: many datasets carry a rendered `text` or `prompt` beside the columns that it was made from.
PROMPTS = ("input_ids", *CHATS, *QUESTIONS, "text")
ANSWERS = ("completion", "output", "response", "answer", "solution", "tool_calls")
PAIRS = (("chosen", "rejected"), ("preferred_output", "non_preferred_output"), ("chosen_response", "rejected_response"))
SIDES = tuple(side for pair in PAIRS for side in pair)

SYSTEMS = ("system", "system_prompt")
ALPACA_INPUTS = ("input", "context")
# A question may make no sense without these.
BACKGROUND = ("context", "passage", "body", "document", "article", "story", "choices", "options")
LABELS = ("label", "kto_tag")
WEIGHTS = ("weight", "train", "training", "loss")
MEDIA = ("images", "image", "videos", "video", "audios", "audio")
MASKS = ("completion_mask", "assistant_masks", "loss_mask")
LENGTHS = ("seq_lengths", "document_lengths")

NAMES = frozenset(
    (
        *(*PROMPTS, *ANSWERS, *SIDES, *SYSTEMS, *ALPACA_INPUTS, *LABELS, *WEIGHTS[:2], *MEDIA, *MASKS, *LENGTHS),
        *("history", "tools", "functions", "reasoning", "chat_template_kwargs"),
        *("labels", "attention_mask", "position_ids", "dtype"),
    )
)
