"""An asyncio server and its clients on loopback, and a subprocess. Prints digests of the data."""

import asyncio
import hashlib

DATA = b"".join(hashlib.sha256(b"%d" % number).digest() for number in range(600))


async def serve(reader, writer):
    while chunk := await reader.read(4096):
        writer.write(chunk)
        await writer.drain()
    writer.close()


async def call(port):
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(DATA)
    writer.write_eof()
    answer = await reader.read()
    writer.close()
    return answer


async def main():
    async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
        port = server.sockets[0].getsockname()[1]
        answers = await asyncio.gather(*(call(port) for _ in range(3)))
    pipe = asyncio.subprocess.PIPE
    cat = await asyncio.create_subprocess_exec("cat", stdin=pipe, stdout=pipe)
    answers.append((await cat.communicate(DATA))[0])
    print([hashlib.sha256(answer).hexdigest() for answer in answers])


asyncio.run(main())
