import minigen
from minigen.chat.schemas import described, with_note

SCHEMA = minigen.JsonSchema({"type": "string", "description": "Größe <in cm>"})
USER = {"role": "user", "content": "How tall?"}


def test_the_schema_ends_the_system_message():
    [system, user] = with_note([USER], described(SCHEMA))
    assert (system["role"], user) == ("system", USER) and "Größe <in cm>" in system["content"]
    own = {"role": "system", "content": "Be brief."}
    assert with_note([own, USER], described(SCHEMA)) == [own | {"content": f"Be brief.\n\n{system['content']}"}, USER]
    assert own["content"] == "Be brief."
