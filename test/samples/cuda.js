import { tensorFromCuda } from 'tensorkeep';

const [pointer, stream, owner] = [0n, 0n, {}];
const launchNextStep = (_stream) => {};
