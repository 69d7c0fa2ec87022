project('greet', 'c')
test('greet', executable('greet', 'src/greet.c'))
