import minigen
from minigen.chat.schemas import with_schema

SCHEMA = minigen.JsonSchema({"type": "string", "description": "Größe <in cm>"})
USER = {"role": "user", "content": "How tall?"}


def test_the_schema_ends_the_system_message():
    [system, user] = with_schema([USER], SCHEMA)
    assert (system["role"], user) == ("system", USER) and "Größe <in cm>" in system["content"]
    own = {"role": "developer", "content": "Be brief."}
    assert with_schema([own, USER], SCHEMA) == [own | {"content": f"Be brief.\n\n{system['content']}"}, USER]
    assert own["content"] == "Be brief."
