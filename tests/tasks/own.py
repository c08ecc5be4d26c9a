"""Workflows of a user's own on tasks."""


async def _act(task, session):
    completion = await task.client.chat.completions.create(model="policy", messages=task.messages)
    await session.run(reply := completion.choices[0].message.content)
    return reply


async def one_command(task):
    async with task.workspace() as session:
        reply = await _act(task, session)
    return await task.grade(reply)


async def grades_too_early(task):
    async with task.workspace() as session:
        return await task.grade(await _act(task, session))
