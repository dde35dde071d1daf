from packtrain.tools.modelfile import _line


def test_a_system_prompt_of_several_lines_keeps_its_quotes():
    text = 'Say "yes"\nor "no".'
    assert _line("SYSTEM", text) == f'SYSTEM """{text}"""\n'


def test_a_text_that_could_close_its_quotes_adds_no_directive():
    assert _line("SYSTEM", 'a"""\nFROM other') == ""
