Object.assign(process.env, { RANK: '0', WORLD_SIZE: '1' });
