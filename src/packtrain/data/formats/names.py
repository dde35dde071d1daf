"""The names of columns and roles that have a meaning, in all the spellings that datasets use."""

CHATS = ("messages", "conversations", "conversation")
WRAPPED = (*CHATS, "contents")  # the keys of a chat within an object that a column holds
QUESTIONS = ("instruction", "prompt", "question", "problem", "query", "input")
# In order of precedence: many datasets carry a rendered `text` or `prompt` beside the columns that it was made from.
PROMPTS = ("input_ids", *CHATS, *QUESTIONS, "text")
ANSWERS = ("completion", "output", "response", "answer", "solution", "tool_calls")
PAIRS = (
    ("chosen", "rejected"),
    ("preferred_output", "non_preferred_output"),
    ("chosen_response", "rejected_response"),
    ("chosen_messages", "rejected_messages"),
)
SIDES = tuple(side for pair in PAIRS for side in pair)

ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bing", "bard", "bot", "ai", "model"), "assistant"),
    **dict.fromkeys(("function_call", "tool_call"), "call"),
    **dict.fromkeys(("tool", "function", "observation", "ipython", "tool_response", "function_response"), "tool"),
}
ROLE_FIELDS = ("role", "from", "speaker")

SYSTEMS = (
    *("system", "system_prompt", "systemprompt", "sys_prompt", "system_message", "systemmessage"),
    *("system_instruction", "systeminstruction", "system_instructions"),
)
TOOLS = ("tools", "functions", "toolconfig", "tool_config")
ONLY_IN_CHATS = (*SYSTEMS, *TOOLS, "history")
ALPACA_INPUTS = ("input", "context")
# A question may make no sense without these.
BACKGROUND = ("instructions", "context", "passage", "body", "document", "article", "story", "choices", "options")
REASONING = ("reasoning_content", "reasoning", "thinking")
# These may hold the answer's reasoning, or only a remark on it.
LIKE_REASONING = (
    *("thought", "thoughts", "think", "reasoning_trace", "rationale"),
    *("cot", "complex_cot", "chain_of_thought"),
)
VARIABLES = ("chat_template_kwargs", "enable_thinking", "reasoning_effort")
# A chat template has no place for these.
LIKE_TOOLS = ("available_tools", "tool_definitions", "tool_schemas", "function_definitions")
OUTSIDE_THEIR_TURNS = ("rejected_tools", "chosen_reasoning", "rejected_reasoning", "tool_responses", "tool_results")
REQUEST = ("tool_choice", "toolchoice", "function_call", "response_format", "documents", "previous_response_id")
LABELS = ("label", "kto_tag")
WEIGHTS = ("weight", "train", "trainable", "loss_weight", "sample_weight", "loss_scale")
IMAGES = ("images", "image")
REJECTED_IMAGES = "rejected_images"  # ms-swift's
OTHER_MEDIA = ("videos", "video", "audios", "audio")
MEDIA = (*IMAGES, *OTHER_MEDIA)
MASKS = ("completion_mask", "assistant_masks", "loss_mask")
LENGTHS = ("seq_lengths", "document_lengths")

# What --columns can set, and what marks a table's header.
NAMES = frozenset(
    (
        *(*PROMPTS, *ANSWERS, *SIDES, *SYSTEMS, *ALPACA_INPUTS, *LABELS, *WEIGHTS[:2], *MEDIA, *MASKS, *LENGTHS),
        *("history", "tools", "functions", "reasoning", "chat_template_kwargs"),
        *("labels", "attention_mask", "position_ids", "dtype", "text_pair"),
    )
)
KNOWN = NAMES.union(
    TOOLS, BACKGROUND, REASONING, LIKE_REASONING, WEIGHTS, VARIABLES, LIKE_TOOLS, OUTSIDE_THEIR_TURNS, REQUEST
)
