"""The official MCP client, talking to a server on stdio."""

import contextlib

from mcp import ClientSession, StdioServerParameters
from mcp.client.stdio import stdio_client
from mcp.types import Implementation


class Tools:
    def __init__(self, session, greeting):
        self.session, self.greeting = session, greeting

    async def call(self, tool, arguments, fails):
        result = await self.session.call_tool(tool, arguments)
        text = "\n".join(block.text for block in result.content)
        assert result.isError == fails, text
        return text

    async def use(self, tool, /, **arguments):
        return await self.call(tool, arguments, fails=False)

    async def fail(self, tool, /, **arguments):
        return await self.call(tool, arguments, fails=True)


@contextlib.asynccontextmanager
async def connected(command, *arguments, env):
    server = StdioServerParameters(command=str(command), args=list(map(str, arguments)), env=env)
    client = Implementation(name="tester", version="1")
    async with (
        stdio_client(server) as streams,
        ClientSession(*streams, client_info=client) as session,
    ):
        yield Tools(session, await session.initialize())
